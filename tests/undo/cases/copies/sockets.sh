# A copy does not take a socket in a shared folder from its original, and a suspended guest gets its own back.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
. "${0%/*}/../../../network/lib.sh"
mkdir shared
quiet start --name "$TAG" --memory 256m -v "$PWD/shared:/shared" "$DEV" python3 -c "$GREET" /shared/app.sock
await logged "$TAG" ready
quiet agentvm fork "$TAG" "$TAG-copy"
python3 -c "$DIAL" shared/app.sock
await logged "$TAG" called
logged "$TAG-copy" called || echo "the original was called"
engine exec "$TAG-copy" python3 -c "$DIAL" /shared/app.sock
await logged "$TAG-copy" called
quiet engine rm --force "$TAG-copy"

quiet agentvm suspend "$TAG"
await prints false inspect "$TAG" .State.Running
python3 -c "$DIAL" shared/app.sock
quiet engine start "$TAG"
python3 -c "$DIAL" shared/app.sock
