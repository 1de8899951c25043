# When a client gives up, the server's connection ends too, and not only once a timer has run out.
. "${0%/*}/../../lib.sh"
c=$(idle "$DEV")
for version in http1.1 http2; do
    engine exec --detach "$c" sh -c "echo \$\$ >/tmp/client; exec curl --$version https://api.example.com/silent?$version"
    await grep -q "GET.*$version" "$MOCKS/arrivals"
    inside "$c" <<<'kill -KILL "$(cat /tmp/client)"'
    SLOW=1 await grep -q abandoned "$MOCKS/arrivals"
    arrivals abandoned
done
