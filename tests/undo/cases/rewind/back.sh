# A rewind saves what it leaves, also under --force and for a stopped container.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
counter -v "$PWD/project:/workspace"
agentvm snapshot "$TAG"
first=$(fingerprint project)
count
inside 'cd /workspace; echo guest >README; rm -r src; seq 5000 >new; echo kept >/in-rootfs'
echo host >>project/README
left=$(fingerprint project)
said agentvm rewind --force "$TAG"
[[ $(fingerprint project) == "$first" ]]
said agentvm rewind "$TAG" before-rewind-1
[[ $(fingerprint project) == "$left" ]]
count

# Automatic snapshots are few, take no number, and are never the default.
for _ in 1 2 3 4 5; do agentvm rewind "$TAG" | sed -n 's/^rewound .* to \(.*\):.*/\1/p'; done | uniq
said agentvm rewind --no-save "$TAG"
agentvm snapshot "$TAG"
agentvm snapshots --json "$TAG" | python3 -c '
import json, sys
for row in json.load(sys.stdin):
    print(row["label"], row["automatic"], row["memory"])'

inside 'echo unsaved | tee /workspace/README >/in-rootfs'
quiet engine kill "$TAG"
quiet engine wait "$TAG"
said agentvm rewind "$TAG"
quiet engine start "$TAG"
inside 'cat /workspace/README; test ! -e /in-rootfs'
said agentvm rewind "$TAG" before-rewind-8
inside 'cat /workspace/README /in-rootfs'
