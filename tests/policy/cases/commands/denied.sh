# ls counts what was blocked, and audit --denied has one line for each host.
. "${0%/*}/../../lib.sh"
c=$(idle --name "$TAG" "$DEV")
blocked() { agentvm ls --json "$TAG" | jq '.[].blocked_attempts'; }
inside "$c" <<<'curl -sS http://www.example.org/'
agentvm audit "$TAG" --denied
blocked
inside "$c" <<'END'
fails "a name" curl -f http://evil.test/
for port in 22 2222 22; do fails "port $port" bash -c ": </dev/tcp/www.example.org/$port"; done
fails "a denied name" curl -f --resolve upload.example.org:443:203.0.113.11 https://upload.example.org/
END
agentvm audit "$TAG" --denied
agentvm audit "$TAG" --denied --json | jq -c 'del(.last_time)' | head -n 1
blocked
agentvm ls "$TAG" | awk '{ print $(NF - 1) }'
