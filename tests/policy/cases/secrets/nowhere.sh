# However a server echoes the key, it is in no memory, file, argument, log or snapshot but the broker's.
. "${0%/*}/../../lib.sh"
c=$(start "$DEV" sh -c '
    get() { curl -s -H "x-api-key: $API_KEY" "$@"; }
    get -i https://api.example.com/echo | grep -i x-api-key | tr -d "\r"
    get https://api.example.com/split
    get https://api.example.com/base64 | cut -c 1-50
    get --compressed https://api.example.com/gzip
    get https://api.example.com/cut; echo
    get -o /dev/null "https://api.example.com/cut?short" || echo "a short body fails"
    echo done; sleep 86400')
await logged "$c" ^done
engine logs "$c" | sed 's/\*\{40,\}/MASKED/; s/^x-echo/X-Echo/'
arrivals /echo

monitor=$(inspect "$c" .State.Pid) root=$(state_root "$c")
mapfile -t sandbox < <(echo "$monitor"; pgrep --parent "$monitor")
echo "in memory: $(python3 "${0%/*}/../../find-in-memory.py" "$MOCKS/keys/api" "${sandbox[@]}")"
agentvm --root "$root" checkpoint --leave-running --image-path "$PWD/snapshot" "$c"
grep -rqaF agentvm-placeholder-for-API_KEY snapshot && echo "the snapshot has the placeholder"
engine inspect "$c" >inspected
ps -eww -o args >arguments
grep -rlaF -D skip -f "$MOCKS/keys/api" . "$root" "$MOCKS/data" "/proc/$monitor/environ" || echo "in no file"
run -v "$MOCKS/keys:/keys:ro" "$BUSYBOX" true 2>&1 | grep -o 'could read the secret API_KEY' | head -n 1

quiet engine kill "$c"
no_secret_reader() { ! pgrep --runstates R,S --exact agentvm-secrets; }
await no_secret_reader
