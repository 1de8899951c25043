# The release's snapshot and undo log rewind a container that had stopped.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
project
counter -v "$PWD/project:/workspace"
count
before=$(fingerprint project)
agentvm snapshot "$TAG" before
count
inside 'cd /workspace; echo changed >>README; rm -r src blob'
quiet engine stop -t 0 "$TAG"
upgrade
agentvm ls | grep -q "^$TAG .* stopped .* has snapshots"
quiet agentvm rewind "$TAG" before
quiet engine start "$TAG"
runs_on new
[[ $(fingerprint project) == "$before" ]]
count
