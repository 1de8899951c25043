# A key goes in its one query parameter, survives a redirect, and reaches neither the guest nor a log.
. "${0%/*}/../../lib.sh"
under querying
c=$(idle --name "$TAG" "$DEV")
agentvm debug "$TAG" network --level trace >debug.log 2>said &
await grep 'The log is on' said
inside "$c" <<'END' | sed 's/\*\{40,\}/MASKED/'
for version in --http1.1 --http2; do curl -sS $version "https://api.example.com/query?a=1&key=$API_KEY"; done
curl -sSL "https://api.example.com/moved?key=$API_KEY"
for path in moved login; do curl -sS -w '%{redirect_url}\n' "https://api.example.com/$path?key=$API_KEY"; done
send() { curl -sS -o /dev/null "$@"; }
send "https://api.example.com/1?key=mine&other=$API_KEY"
send -H "x-api-key: $API_KEY" https://api.example.com/2
send "http://api.example.com/3?key=$API_KEY"
send -H "x-api-key: $API_KEY" http://www.example.org/4
END
arrivals '/([0-9]|query)'
decisions "$c" '/([0-9]|query) '
await grep 'www.example.org answered' debug.log
quiet engine kill "$c"
wait
agentvm audit "$c" --json >audit.log
grep -raF "${KEY#*/}" debug.log audit.log "$MOCKS/data" || echo "in no log"
