# What the page on policy shows works as it is typed.
# shellcheck source=tests/manual/lib.sh
. "$MANUAL/tests/manual/lib.sh"
open_page docs/policy.md
image_that '! nslookup upload.example.org'
(umask 077 && echo "sk-$TAG" >/etc/agentvm/api-key)
follow profiles.coding
follow 'agentvm audit'
grep -q 'deny.*upload.example.org' ../said && echo audited

echo '[profiles.proxied]' >>"$AGENTVM_CONFIG"
follow no_proxy
quiet agentvm policy check
close_page
