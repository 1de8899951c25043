# agentvm events takes a name or the start of an id, and gives the workload's figures and its OOM kills.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
c=$(idle --name "$TAG-web" --memory 64m --memory-swap 64m --pids-limit 50 "$BUSYBOX")
agentvm events --stats "$TAG-web" | jq -c '[.type, .data.pids, .data.memory.usage.limit]'
agentvm events --interval 0.2s "${c:0:10}" >heard &
await grep -q '"type":"stats"' heard
status engine exec "$c" dd if=/dev/zero of=/dev/null bs=128M count=1
await grep -qxF "{\"type\":\"oom\",\"id\":\"$c\"}" heard
remove "$c"
status wait $!
