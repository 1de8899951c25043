# A fork, a second sandbox and a suspended one each have a disk of their own, which `prune` shows.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
export RUNTIME=agentvm-private
mkdir project
agent "$BUSYBOX"
disks() { said agentvm prune --private "$@" | sed 's/ ([0-9.]* MiB)//'; }
inside 'echo original >node_modules/file'
NAME=$TAG-second agent "$BUSYBOX"
inside 'ls node_modules; echo second >node_modules/file' "$TAG-second"
quiet agentvm fork "$TAG" "$TAG-copy"
inside 'echo copy >>node_modules/file' "$TAG-copy"
for name in "$TAG"{,-second,-copy}; do inside 'echo $(cat node_modules/file)' "$name"; done

quiet agentvm suspend "$TAG"
quiet engine stop --time 0 "$TAG-copy"
disks "$TAG"
disks "$TAG-second"
disks --dry-run "$TAG-copy"
disks "$TAG-copy"
quiet engine start "$TAG" "$TAG-copy"
inside 'cat node_modules/file'
inside 'ls node_modules' "$TAG-copy"

echo a plain prune removes only what has lost its project
quiet engine rm --force "$TAG"{,-second,-copy}
agentvm prune "$TAG" | grep -F "$PWD" | cut -d' ' -f1
rmdir project
agentvm prune --json "$TAG-second" | python3 -c 'import json, sys
print([(it["removed"], it["size_bytes"] > 0) for it in json.load(sys.stdin) if it["kind"] == "private-folders"])'
