# Each distribution's bundle has the CA, also after it is replaced, and the image has none of it.
. "${0%/*}/../../lib.sh"
c=$(idle "$DEV")
inside "$c" <<'END'
url=https://api.example.com/
echo "no variables: $(env -i curl -sS $url)"
echo "by hash: $(env -i python3 -c "import ssl, urllib.request as r
print(r.urlopen('$url', context=ssl.create_default_context(capath='/etc/ssl/certs')).status)")"
grep -c CACertificates /etc/opt/chrome/policies/managed/*.json
env -i sh -lc 'echo "$API_KEY $NODE_EXTRA_CA_CERTS"'
END
echo "changed in the image: $(engine diff "$c" | grep -vc ' /etc$')"
engine exec --user user "$c" sh -c 'echo >>/etc/ssl/certs/ca-certificates.crt; touch /etc/ssl/certs/mine' 2>&1 |
    grep -c 'Permission denied'

bundles=(/etc/ssl/certs/ca-certificates.crt /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem
    /etc/pki/tls/certs/ca-bundle.crt /var/lib/ca-certificates/ca-bundle.pem /etc/ca-certificates/extracted/tls-ca-bundle.pem)
c=$(idle "$BUSYBOX")
engine exec "$c" sh -c 'for bundle; do mkdir -p "${bundle%/*}"; echo first >"$bundle"; done' sh "${bundles[@]}"
for bundle in "${bundles[@]}"; do await engine exec "$c" grep -q BEGIN "$bundle"; done
engine exec "$c" sh -ec 'for bundle; do
    echo second >"$bundle.new"; chmod 640 "$bundle.new"; chown 1000 "$bundle.new"; mv "$bundle.new" "$bundle"
    echo third >>"$bundle"
    echo "$bundle: $(grep -c BEGIN "$bundle") roots"
done' sh "${bundles[@]}"
quiet engine commit --change "LABEL parity=$TAG" "$c" "localhost/$TAG"
RUNTIME=runc run "localhost/$TAG" sh -c 'for bundle; do echo $(stat -c "%a %u" "$bundle") $(cat "$bundle"); done | uniq -c
    find /etc/ssl -type f' sh "${bundles[@]}"
