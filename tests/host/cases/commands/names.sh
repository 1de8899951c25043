# runc's state, ps, pause and resume take an engine's name for a container, but not with --root.
c=$(idle --name "$TAG" "$BUSYBOX")
state() { agentvm state "$1" | jq -r .status; }
agentvm pause "$TAG"
state "${c:0:12}"
agentvm resume "$TAG"
state "$c"
[[ $(agentvm ps --format json "$TAG") == "[$(inspect "$c" .State.Pid)]" ]] && echo "the same process"
root=$(agentvm ls --json "$TAG" | jq -r '.[0].root')
refused() { ! agentvm "$@" 2>error && grep -o 'container does not exist' error; }
refused --root "$root" state "$TAG"
refused state "${c:0:3}"
refused kill "$TAG" KILL
