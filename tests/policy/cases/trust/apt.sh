# apt trusts the CA, also in an image that gets its bundle only later, and the CA stays out of the image.
. "${0%/*}/../../lib.sh"
bare=$(RUNTIME=runc start "$TRUST" sh -c 'dpkg --purge --force-depends ca-certificates && rm -rf /etc/ssl')
quiet engine wait "$bare"
quiet engine commit --change "LABEL parity=$TAG" "$bare" "localhost/$TAG-bare"

c=$(idle "localhost/$TAG-bare")
inside "$c" <<'END'
fetch() {
    /usr/lib/apt/apt-helper download-file https://api.example.com/ "/tmp/$1" >/dev/null 2>&1 && cat "/tmp/$1" || echo "$1: fails"
}
fetch before
DEBIAN_FRONTEND=noninteractive apt-get install --yes /opt/ca-certificates*.deb >&2 && fetch installed
cp /dev/agentvm/added.pem /tmp/ours.pem
openssl req -batch -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=own -keyout /dev/null \
    -out /usr/local/share/ca-certificates/own.crt
update-ca-certificates >&2 && fetch updated
END
quiet engine commit --change "LABEL parity=$TAG" "$c" "localhost/$TAG"
RUNTIME=runc run "localhost/$TAG" sh -c '
    has() { grep -rqF -- "$(tail -n 3 "$1" | head -n 1)" "$2" && echo yes || echo no; }
    echo "the image has its own root: $(has /usr/local/share/ca-certificates/own.crt /etc/ssl/certs/ca-certificates.crt)"
    echo "the image has ours: $(has /tmp/ours.pem /etc)"'
