# After a rewind, the host reaches the sockets that the guest had at the snapshot, and no later one.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
. "${0%/*}/../../../network/lib.sh"
mkdir project
quiet start --name "$TAG" --memory 256m -v "$PWD/project:/workspace" "$DEV" python3 -c "$GREET" /workspace/{kept,removed}.sock
await logged "$TAG" ready
quiet agentvm snapshot "$TAG" before
for _ in 1 2; do
    inside 'rm /workspace/removed.sock'
    quiet engine exec --detach "$TAG" python3 -c "$GREET" /workspace/later.sock
    await test -S project/later.sock
    python3 -c "$DIAL" project/{kept,removed,later}.sock
    quiet agentvm rewind "$TAG" before
    python3 -c "$DIAL" project/{kept,removed,later}.sock
    engine exec "$TAG" python3 -c "$DIAL" /workspace/{kept,removed}.sock
done

# A socket that a rewind has bound again is still the guest's to take back.
quiet engine exec --detach "$TAG" python3 -c "$GREET" /workspace/later.sock
await test -S project/later.sock
quiet agentvm snapshot "$TAG" after
for label in after before; do
    quiet agentvm rewind "$TAG" $label
    python3 -c "$DIAL" project/later.sock
done
