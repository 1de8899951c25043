# Turns go on after a restart, a rewind and a suspension, and can be undone once the container has stopped.
. "${0%/*}/../../turns.sh"
sandbox "$BUSYBOX" --stop-signal KILL
snapshotters() { pgrep -cx agentvm-turns || true; }
undo() { said agentvm undo "$TAG" | sed 1q; }
undo
agent 'turn "touch a"; turn "touch b"'
quiet engine restart "$TAG"
agent 'turn "touch c"'
quiet agentvm snapshot "$TAG" named
agent 'turn "touch d /in-rootfs"; turn :'
quiet agentvm rewind "$TAG"
agent 'turn "touch e"'
quiet agentvm suspend "$TAG"
await prints false inspect "$TAG" .State.Running
await prints 0 snapshotters
quiet engine start "$TAG"
agent 'turn "touch f /in-rootfs; echo kept >/home/agent/history"'
turns
undo
agent 'echo * /in-rootfs $(cat /home/agent/history)'
quiet agentvm snapshot --rm "$TAG" named before-rewind-1
agent 'turn "rm a"'
quiet engine stop "$TAG"
said agentvm undo
undo
undo
agentvm diff --stat "$TAG"
# Once all is accepted, a start brings the owner's newer work, and keeps the turns.
quiet agentvm accept "$TAG"
touch project/owners
quiet engine start "$TAG"
agent 'turn "rm owners"'
undo
agent 'echo *'
quiet engine rm --force "$TAG"
await prints 0 snapshotters
