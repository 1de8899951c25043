# A suspended container has no process, and goes on where it was.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
counter --restart always
count
for _ in 1 2; do
    pid=$(inspect "$TAG" .State.Pid)
    quiet agentvm suspend "$TAG"
    await prints false inspect "$TAG" .State.Running
    [[ ! -e /proc/$pid ]]
    agentvm ls | grep -q "^$TAG .* suspended .* has snapshots"
    quiet engine start "$TAG"
    count
done
agentvm snapshots --json "$TAG"
quiet start --rm --name "$TAG-passing" "$BUSYBOX" sleep 86400
said agentvm suspend "$TAG-passing"
