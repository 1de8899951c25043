# A user's commands know that a container is running, although undo sees it from the engine's namespaces.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
((EUID != 0))
quiet idle --name "$TAG" "$BUSYBOX"
agentvm snapshot "$TAG" kept
quiet agentvm prune --force
agentvm snapshots "$TAG" | grep -o '^kept'
