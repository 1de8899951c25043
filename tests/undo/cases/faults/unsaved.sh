# A guest that cannot be saved is rewound all the same, and its files can be had back.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
counter -v "$PWD/project:/workspace"
quiet agentvm snapshot "$TAG"
inside 'echo work >/workspace/README; dd if=/dev/zero of=/tmp/big bs=1M count=65 2>/dev/null
    exec 3</tmp/big; rm /tmp/big; sleep 86400 >/dev/null 2>&1 &'
said agentvm rewind "$TAG"
cat project/README
count
said agentvm rewind "$TAG" before-rewind-1
cat project/README
