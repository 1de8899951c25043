# Snapshots can be removed from a disk that has no free block.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
mount -t tmpfs -o size=400m,mode=700 data /var/lib/agentvm
trap 'engine rm --force "$TAG" >&2; umount --lazy /var/lib/agentvm' EXIT
project
counter -v "$PWD/project:/workspace"
for label in first second third; do quiet agentvm snapshot "$TAG" $label; done
remove_when_full() {
    cat /dev/zero >/var/lib/agentvm/ballast || true
    said agentvm snapshot --rm "$TAG" "$1"
    agentvm snapshots "$TAG" | awk 'NR > 1 { print $1 }' | xargs
    rm /var/lib/agentvm/ballast
}
remove_when_full second
# One that has only files frees no block at all.
inside 'echo wrecked >/workspace/README'
quiet agentvm rewind --files-only "$TAG"
remove_when_full before-rewind-1
remove_when_full first
agentvm snapshot "$TAG" first
quiet agentvm rewind "$TAG" third
count
