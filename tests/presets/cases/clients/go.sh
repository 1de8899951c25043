# Go fetches a module through the proxy's redirect, and asks for its checksum, which no mock can sign.
. "${0%/*}/../../lib.sh"
under go <<'END'
# Go reads this whole folder within its 10 s for the first handshake, which an emulator can miss.
export SSL_CERT_DIR=/none
go telemetry off
go mod init mine 2>/dev/null
go mod download example.com/demo@v1.0.0 2>&1 | sed "s/.*go.mod: //"
GONOSUMDB=example.com go get example.com/demo@v1.0.0 2>&1 | grep added
END
