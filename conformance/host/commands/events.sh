# agentvm events takes a name or the start of an id, and gives the workload's figures and its OOM kills.
c=$(idle --name "$TAG-web" --memory 64m --memory-swap 64m --pids-limit 50 "$BUSYBOX")
agentvm events --stats "$TAG-web" | jq -c '[.type, .data.pids, .data.memory.usage.limit]'
agentvm events --interval 0.2s "${c:0:10}" >events &
await grep -q '"type":"stats"' events
status engine exec "$c" dd if=/dev/zero of=/dev/null bs=128M count=1
await grep -qxF "{\"type\":\"oom\",\"id\":\"$c\"}" events
quiet engine rm --force "$c"
status wait $!
