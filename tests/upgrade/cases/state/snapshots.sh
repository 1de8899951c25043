# The release's snapshots and undo log rewind a running container, backwards and forwards.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
project
counter -v "$PWD/project:/workspace"
first=$(fingerprint project)
agentvm snapshot "$TAG" first
count
inside 'cd /workspace; echo changed >>src/main.c; mv src lib; rm blob; echo new >new'
second=$(fingerprint project)
agentvm snapshot "$TAG" second
inside 'rm -r /workspace/* /bin/cat'
listed=$(agentvm snapshots --json "$TAG" | grep -E '"(label|time)"')
upgrade
[[ $(agentvm snapshots --json "$TAG" | grep -E '"(label|time)"') == "$listed" ]]
quiet agentvm rewind "$TAG" first
[[ $(fingerprint project) == "$first" ]]
count
quiet agentvm rewind "$TAG" second
[[ $(fingerprint project) == "$second" ]]
count
quiet agentvm snapshot --rm --all "$TAG"
agentvm snapshots --json "$TAG"
