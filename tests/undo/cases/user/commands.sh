# An ordinary user runs each command with --json, and owns whatever it writes into the project.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
((EUID != 0))
top=$PWD user=()
if [[ $KIND == docker && ! ${DOCKER_HOST-} ]]; then
    user=(--user "$(id -u):$(id -g)")
else
    # A rootless engine needs no privilege.
    mkdir bin && printf '#!/bin/sh\necho "sudo was called" >&2; exit 1\n' >bin/sudo && chmod +x bin/sudo
    PATH=$PWD/bin:$PATH
fi
# ask FILTER COMMAND [ARG...]: all of the output must be JSON.
ask() {
    local status=0
    agentvm "$2" --json "${@:3}" >"$top/json" || status=$?
    echo "$2: $(jq -c "$1" "$top/json") status $status" | sed "s|$top|PWD|g; s/$TAG/NAME/g"
}
repository
mkdir shared && echo kept >shared/file
RUNTIME=agentvm-sharing agent "$DEV" "${user[@]}" -v "$PWD/shared:/cache"

ask "map(select(.name == \"$TAG\") | .state)" ls
ask '.processes | map([.pid, .command])' top "$TAG"
ask . allow "$TAG" example.org
ask . deny "$TAG" example.net
inside 'getent hosts example.net || true'
agentvm audit --json "$TAG" | jq -sc 'map(select(.host == "example.net") | [.host, .decision])[0]'
ask keys usage "$TAG"
agentvm debug --json "$TAG" files >log 2>said &
await grep 'The log is on' said
inside 'mkdir /cache/logged'
await grep 'mkdir /cache/logged: ok' log
jq -c keys log | sort -u

ask . snapshot "$TAG" first
ask 'map(.label)' snapshots "$TAG"
inside 'rm /cache/file'
ask . rewind "$TAG"
show ../shared/file
ask '.removed | length' snapshot --rm --all "$TAG"

inside 'mkdir -p new/deep; echo new >new/deep/file; ln -s README link; git add --all; git commit -qm theirs
    echo more >>src/main.c; echo more >>README; echo draft >draft'
(cd project/src && ask '.files | map(.path)' diff "$TAG" main.c)
ask . discard "$TAG" draft
ask '.files | length' diff "$TAG"
ask . accept "$TAG"
ask . accept --undo "$TAG"
echo mine >>project/README
ask . accept "$TAG"
owner checkout --quiet README
quiet agentvm diff "$TAG"
ask .changes accept "$TAG"
echo mine >project/mine
ask . refresh "$TAG"
echo "not the user's: $(find project shared ! -user "$(id -u)" -o ! -group "$(id -g)")"

ask '.mounts |= sort_by(.destination)' fork "$TAG" "$TAG-copy"
quiet engine kill "$TAG-copy"
ask '.size_bytes |= . > 0' suspend "$TAG"
status wait $!
await prints false inspect "$TAG" .State.Running
ask . suspend "$TAG"
ask 'map([.state, .is_suspended])' ls "$TAG"
agentvm ls "$TAG" | awk 'NR == 2 { print $5 }'
quiet engine rm --force "$TAG"
ask 'map([.name, .kind, .removed])' prune --force "$TAG"
