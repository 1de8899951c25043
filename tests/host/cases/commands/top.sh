# agentvm top lists what runs inside, by the container's own PIDs and users, as harmless text.
c=$(start --name "$TAG" "$BUSYBOX" sh -c 'echo ann:x:7:7::/:/bin/sh >>/etc/passwd; exec sleep 86400')
await engine exec "$c" grep ann /etc/passwd
quiet engine exec --detach --user 7 "$c" sh -c 'while :; do :; done' "$(printf 'red\033[31m\nline')"
quiet engine exec --detach --user 8 "$c" sh -c 'sleep 1000000; :' "$(printf %05000d 0)"
rows() { agentvm top --json "$TAG" | jq -c ".processes | $1"; }
await prints true rows 'any(.uid == 7 and .cpu_milliseconds > 0) and any(.command == "sleep 1000000")'
rows '.[0] | [.pid, .user, .state, .command, .memory_bytes > 0]'
rows '.[] | select(.uid == 7) | [.user, .state, .command]'
rows 'map(select(.uid == 8) | [.user, (.command | length)])'
agentvm top "$TAG" >table
awk 'NR <= 2 { print $1, $2, $3, $NF }' table
grep -o 'red.*' table
pid=$(rows '.[] | select(.uid == 7) | .pid')
engine exec "$c" sh -c "kill $pid; rm /etc/passwd; mkfifo /etc/passwd"
await prints false rows 'any(.uid == 7)'
rows '.[0].user'
quiet engine pause "$c"
status agentvm top "$TAG" 2>&1 | sed "s/$TAG/NAME/"
