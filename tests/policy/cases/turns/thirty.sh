# Of 30 turns, the 20th runs rm -rf. Undo takes it back under the running agent, and each turn can be restored.
. "${0%/*}/../../turns.sh"
sandbox "$BUSYBOX"
mkdir home/gate
# The agent is one process throughout. It waits for its owner after the bad turn and the next request.
agent 'await() { touch /home/agent/gate/at-$1; until [ -e /home/agent/gate/past-$1 ]; do sleep 0.1; done; }
    for n in $(seq 30); do
        if [ $n = 20 ]; then turn "rm -rf /app/*"; await 1; turn :; await 2; else turn "echo $n >>src/log; echo $n >src/$n"; fi
        echo $n >>/home/agent/history
    done; turn :' &
files() { agent 'echo $(ls src 2>/dev/null | wc -l) files, last $(tail -n 1 src/log 2>/dev/null)'; }
await test -e home/gate/at-1
said agentvm undo --dry-run | tail -n 2
touch home/gate/past-1
await test -e home/gate/at-2
files
said agentvm undo
files
said agentvm undo "$TAG"
files
quiet agentvm rewind "$TAG" turn-19
files
touch home/gate/past-2
wait $!
turns | sed -n '1,2p; 20,24p; $p'
agentvm diff "$TAG" --from turn-24 --to turn-25 | grep '^[-+]'
for turn in 20 7 30; do
    quiet agentvm rewind "$TAG" turn-$turn
    files
done
quiet agentvm undo
quiet agentvm rewind "$TAG" before-rewind-7
files
quiet agentvm undo
files
# The turn that was taken back is not among those that led here.
quiet agentvm rewind "$TAG" turn-21
agentvm undo --json | grep '"label"'
echo "the agent's history has $(wc -l <home/history) turns, and the owner's folder has $(ls project/src)"
