# A sandbox that the release started takes every command, and then starts again on the new build.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
project
counter -v "$PWD/project:/workspace"
count
upgrade
runs_on old
count
quiet engine pause "$TAG"
agentvm ls | grep -o "^$TAG .* $BACKEND  *paused" | awk '{ print $NF }'
quiet engine unpause "$TAG"
agentvm snapshot "$TAG"
before=$(fingerprint project)
inside 'rm -r /workspace/src'
count
quiet agentvm rewind "$TAG"
[[ $(fingerprint project) == "$before" ]]
count
quiet engine stop -t 1 "$TAG"
inspect "$TAG" .State.ExitCode
quiet engine start "$TAG"
runs_on new
inside 'cat /workspace/README'
