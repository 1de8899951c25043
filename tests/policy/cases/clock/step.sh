# Intercepted HTTPS goes on working when the host's clock jumps ahead, as it does after a long sleep.
. "${0%/*}/../../lib.sh"
[[ ${AGENTVM_LAB-} ]] || { echo "this case sets the clock; run it under tests/lab/run --systemd" >&2 && exit 1; }
c=$(idle "$DEV")
date -s '+2 days' >/dev/null
trap 'date -s "-2 days" >/dev/null' EXIT
inside "$c" <<<'curl -sSv -o /dev/null https://api.example.com/ 2>&1 | grep -Eo "issuer: CN=agentvm|verify ok|HTTP/[0-9.]+ 200" | cut -d / -f 1'
