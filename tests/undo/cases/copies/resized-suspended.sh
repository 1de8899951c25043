# A guest that was suspended under a small limit resumes under the container's larger one.
# Docker only: Podman 4 cannot update a stopped container, under runc either.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
limit() { quiet engine update --memory "$1" --memory-swap "$1" "$TAG"; }
counter
count
limit 128m
quiet agentvm suspend "$TAG"
await prints false inspect "$TAG" .State.Running
limit 2g
quiet engine start "$TAG"
count
inside 'cat /sys/fs/cgroup/memory.max; dd if=/dev/zero of=/dev/null bs=300M count=1 2>/dev/null || echo killed'
