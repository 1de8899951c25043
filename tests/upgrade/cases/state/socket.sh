# A guest that the release suspended still reaches the socket that it has mounted.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
# shellcheck source=tests/network/lib.sh
. "${0%/*}/../../../network/lib.sh"
greet host.sock
quiet idle --name "$TAG" --memory 256m -v "$PWD/host.sock:/var/run/service.sock" "$DEV"
quiet agentvm suspend "$TAG"
await prints false inspect "$TAG" .State.Running
upgrade
quiet engine start "$TAG"
runs_on new
engine exec "$TAG" python3 -c "$DIAL" /run/service.sock
