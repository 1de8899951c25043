# A socket in a folder under review works inside and never reaches the host. One in a `direct` folder does.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
. "${0%/*}/../../../network/lib.sh"
mkdir project cache
greet project/host.sock
RUNTIME=agentvm-sharing quiet start --name "$TAG" -v "$PWD/project:/workspace" -v "$PWD/cache:/cache" "$DEV" \
    python3 -c "$GREET" /workspace/app.sock /cache/app.sock
await logged "$TAG" ready
python3 -c "$DIAL" {project,cache}/app.sock
engine exec "$TAG" python3 -c "$DIAL" /workspace/{app,host}.sock
