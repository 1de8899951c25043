# A rewind gives a private folder as it was. One of files alone leaves its disk to the guest.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
export RUNTIME=agentvm-private
mkdir project
agent "$BUSYBOX"
look() { inside 'grep -r . . | sort'; }
inside 'mkdir node_modules/a; echo one >node_modules/a/file; echo one >page'
agentvm snapshot "$TAG" one
inside 'rm -r node_modules/a; echo two >node_modules/b; echo two >page; sync'
agentvm diff --stat "$TAG" --from one | grep -o '^ [a-z/]* *|' | tr -d ' |'
said agentvm rewind --dry-run "$TAG" | grep workspace
quiet agentvm rewind "$TAG"
look
quiet agentvm rewind "$TAG" before-rewind-1
look
echo files only
quiet agentvm rewind --files-only "$TAG" one
quiet engine restart --time 0 "$TAG"
look
echo another run does not take the disk that the snapshots need
quiet engine kill "$TAG" && quiet engine wait "$TAG"
run --memory 256m -v "$PWD/project:/app" "$BUSYBOX" sh -ec 'cat /app/node_modules/b; rm /app/node_modules/b'
quiet agentvm rewind "$TAG" one
quiet engine start "$TAG"
look
quiet engine restart --time 0 "$TAG"
look
echo files only, once it has stopped
inside 'rm -r node_modules/a'
quiet engine kill "$TAG" && quiet engine wait "$TAG"
quiet agentvm rewind --files-only "$TAG" one
quiet engine start "$TAG"
look
