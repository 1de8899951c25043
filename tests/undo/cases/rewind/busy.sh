# A snapshot holds one moment, although the guest and the file server write to memory while it is taken.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
mkdir project
for name in 0 1 2; do head -c 1000000 /dev/urandom >project/$name; done
head -c 1000000 /dev/zero >project/3
# Each turn overwrites one file's pages in place, and then notes what the file now holds.
churn='cd /held; turn=0; until [ -e stop ]; do
    turn=$((turn + 1)) && dd if=/workspace/$((turn % 4)) of=$((turn % 23)) bs=1M conv=notrunc 2>/dev/null
    echo $((turn % 4)) >$((turn % 23)).holds
done; touch stopped; sleep 86400'
quiet start --name "$TAG" --memory 512m --tmpfs /held:size=400m -v "$PWD/project:/workspace" "$BUSYBOX" sh -c "$churn"
await inside 'test -e /held/0.holds'
for _ in 1 2; do
    # Enough memory in use for it to be copied while the guest runs.
    inside 'dd if=/dev/zero of=/held/ballast bs=1M count=260 conv=notrunc 2>/dev/null'
    quiet agentvm snapshot "$TAG"
    inside 'touch /held/stop'
    await inside 'test -e /held/stopped'
    quiet agentvm rewind "$TAG"
done
inside 'touch /held/stop'
await inside 'test -e /held/stopped'
check() { inside 'cd /held; for n in $(seq 0 22); do cmp "$n" "/workspace/$(cat "$n.holds")" && echo same; done | uniq -c'; }
check
# So does the one that a rewind takes, of which the machine may write only what has changed.
quiet agentvm rewind "$TAG" before-rewind-2
check
quiet agentvm rewind "$TAG" before-rewind-3
check
