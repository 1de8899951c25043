# Snapshots can be removed from a disk that has no free block.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
mount -t tmpfs -o size=400m,mode=700 data /var/lib/agentvm
trap 'engine rm --force "$TAG" >&2; umount --lazy /var/lib/agentvm' EXIT
project
counter -v "$PWD/project:/workspace"
for label in first second third; do quiet agentvm snapshot "$TAG" $label; done
inside 'echo wrecked >/workspace/README'
quiet agentvm rewind --files-only "$TAG"
for label in before-rewind-1 second first; do
    cat /dev/zero >>/var/lib/agentvm/ballast || true
    said agentvm snapshot --rm "$TAG" $label
    agentvm snapshots "$TAG" | awk 'NR > 1 { print $1 }' | xargs
done
rm /var/lib/agentvm/ballast
agentvm snapshot "$TAG" first
quiet agentvm rewind "$TAG" third
count
