# What `discard` has put back is no conflict for a rewind, unless the snapshot had it otherwise.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
RUNTIME=agentvm-careful counter -v "$PWD/project:/workspace"
quiet agentvm snapshot "$TAG"
inside 'cd /workspace; echo bad >README; echo bad >>blob; rm -r link src; touch new; rm /bin/yes'
quiet agentvm discard "$TAG"
quiet agentvm rewind "$TAG"
inside 'cd /workspace; cat README src/deep/notes; wc -c <blob; ls . /bin/yes'
agentvm diff --stat "$TAG"

inside 'echo first >/workspace/README'
quiet agentvm snapshot "$TAG"
inside 'echo second >/workspace/README'
quiet agentvm discard "$TAG"
said agentvm rewind "$TAG" | grep -v ^agentvm:
quiet agentvm rewind --force "$TAG"
inside 'cat /workspace/README'
