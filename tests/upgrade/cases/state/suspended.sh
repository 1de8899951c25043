# A guest that the release suspended survives prune and goes on, with its files still hidden.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
project
echo secret >project/.env
RUNTIME=agentvm-closed counter -v "$PWD/project:/workspace"
count
quiet agentvm suspend "$TAG"
await prints false inspect "$TAG" .State.Running
upgrade
quiet agentvm prune "$TAG"
quiet engine start "$TAG"
runs_on new
count
inside 'cd /workspace; cat README; cat .env || echo hidden'
