# A name means the container that has it now, so an earlier one's snapshots cannot undo its work by mistake.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
counter -v "$PWD/project:/workspace"
earlier=$(engine inspect --format '{{.Id}}' "$TAG")
quiet agentvm snapshot "$TAG"
quiet engine rm --force "$TAG"

counter -v "$PWD/project:/workspace"
inside 'echo later >/workspace/README'
quiet engine stop --time 0 "$TAG"
if agentvm rewind --files-only --force "$TAG" 2>refusal; then echo rewound; fi
sed "s/${earlier:0:12}/EARLIER/; s/$TAG/NAME/g" refusal
cat project/README
agentvm snapshots --json "${earlier:0:12}" | jq length
