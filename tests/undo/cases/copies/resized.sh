# After growing and after shrinking, a saved guest goes on under its container's present limit.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
limit() { quiet engine update --memory "$1" --memory-swap "$1" "$TAG"; }
use_300m() {
    inside 'cat /sys/fs/cgroup/memory.max; dd if=/dev/zero of=/dev/null bs=300M count=1 2>/dev/null || echo killed' "$@"
}
counter --tmpfs /scratch:size=1g
count
quiet agentvm snapshot "$TAG" small

echo "grown:"
limit 1g
inside 'dd if=/dev/zero of=/scratch/held bs=1M count=200 2>/dev/null; echo kept >>/scratch/held'
count
quiet agentvm snapshot "$TAG" large
quiet agentvm rewind "$TAG" small
count
use_300m

echo "shrunk:"
limit 128m
said agentvm rewind "$TAG" large | sed -E 's/of [0-9]+ MiB/of N MiB/'
quiet engine pause "$TAG"
quiet agentvm snapshot "$TAG" paused
quiet agentvm snapshot "$TAG" shrunk
quiet engine unpause "$TAG"
count
quiet agentvm rewind "$TAG" shrunk
use_300m
quiet agentvm fork "$TAG" "$TAG-copy"
count "$TAG-copy"
use_300m "$TAG-copy"

echo "grown to the limit that the refusal names:"
limit "$(said agentvm rewind "$TAG" large | grep -oP '\d+(?= MiB)')m"
quiet agentvm rewind "$TAG" large
inside 'tail -c 5 /scratch/held'
count
