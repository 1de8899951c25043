# A rewind that is cut off and run again still leads back to the state that it first left.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
counter -v "$PWD/project:/workspace"
inside 'cd /workspace/src; for number in $(seq 1500); do echo $number >$number; done'
quiet agentvm snapshot "$TAG" good
good=$(fingerprint project)
for flag in "" --files-only; do
    read -ra options <<<"$flag"
    inside 'rm -r /workspace/src; echo work >/workspace/README'
    left=$(fingerprint project)
    setsid agentvm rewind "${options[@]}" "$TAG" good >&2 &
    until [[ -e project/src ]]; do kill -0 $!; done
    kill -KILL -- -$!
    wait $! || true
    [[ $(fingerprint project) != "$good" ]]
    way_back=$(agentvm rewind "${options[@]}" "$TAG" good | sed -n 's/^to take this back, run: //p')
    [[ $(fingerprint project) == "$good" ]]
    echo "${way_back/$TAG/NAME}"
    quiet eval "$way_back"
    [[ $(fingerprint project) == "$left" ]]
    quiet agentvm rewind "$TAG" good
done
