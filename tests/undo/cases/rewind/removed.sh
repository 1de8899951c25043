# A container that was run with --rm leaves its mounts restorable, and one under review its owner's alone.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
good=$(fingerprint project)
counter --rm -v "$PWD/project:/workspace"
quiet agentvm snapshot "$TAG"
inside 'rm -r /workspace/*'
quiet engine kill "$TAG"
is_gone() { ! engine inspect "$TAG"; }
await is_gone
said agentvm rewind --files-only "$TAG"
[[ $(fingerprint project) == "$good" ]]
quiet agentvm prune "$TAG"

RUNTIME=agentvm-careful counter -v "$PWD/project:/workspace"
inside 'echo first >/workspace/README'
quiet agentvm snapshot "$TAG"
inside 'echo second >/workspace/README'
quiet agentvm rewind --files-only "$TAG"
inside 'cat /workspace/README; echo third >/workspace/README'
quiet engine rm --force "$TAG"
quiet agentvm rewind --files-only "$TAG"
agentvm diff "$TAG" | grep '^+[a-z]'
[[ $(fingerprint project) == "$good" ]]
