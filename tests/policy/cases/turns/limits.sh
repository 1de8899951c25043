# A flood of requests leaves few turns, only the project is logged, and no write fails for the sake of turns.
. "${0%/*}/../../turns.sh"
mkdir -p "$MOCKS/data"
mount -t tmpfs -o size=64m,mode=700 data "$MOCKS/data"
trap 'engine rm --force "$TAG" >&2; umount --lazy "$MOCKS/data"' EXIT
sandbox "$BUSYBOX"
fill() { echo "dd if=/dev/zero of=$1 bs=1M count=$2 conv=notrunc status=none"; }
logged_mib() { du -sm "$(kept)" | cut -f 1; }

agent "$(fill /big 8); $(fill /home/agent/big 8); turn 'rm /big /home/agent/big'; turn :"
echo "$(turns | wc -l) turn in $(logged_mib) MiB"

# Each of these turns takes a snapshot of its own. Those of a flood share them.
agent 'for n in $(seq 70); do turn "echo $n >count"; done; turn :'
turns | sed 's/ .*//; s/turn-//' | xargs
began=$SECONDS
agent 'for client in $(seq 20); do (for n in $(seq 10); do turn "echo $n >flood-$client"; done) & done; wait; cat flood-* | uniq -c | xargs'
newest=$(turns | sed -n '$s/turn-\([0-9]*\).*/\1/p')
((newest - 70 <= 10 * (SECONDS - began + 1) && $(turns | wc -l) <= 80))

# This turn's old bytes would not fit on the disk.
agent "turn '$(fill big 36)'; turn '$(fill big 36)'"
said agentvm undo
agent "turn ': >big'; turn '$(fill big 12)'; turn 'rm big'; turn :"
turns | tail -n 1 | cut -d ' ' -f 2-
# Turns give way as the disk fills.
agent "$(fill first 46)"
await eval '(($(logged_mib) <= 1))'
agent "$(fill second 12); turn 'rm count'"
quiet agentvm undo
agent 'cat count'
