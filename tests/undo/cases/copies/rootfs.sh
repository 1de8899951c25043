# What a fork commits is as good as the original's rootfs, and goes when the copy has gone.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
engine images --all --quiet | sort >before
counter
inside 'mkdir -p /made/deep; echo text >/made/deep/file'
quiet agentvm fork "$TAG" "$TAG-copy"
echo "untagged: $(engine images --quiet --filter dangling=true --filter "label=parity=$TAG" | wc -l)"
# mv would hide a failed rename by copying, and the working directory would be left behind.
inside 'cd /made/deep; mv /made /moved; cat file; pwd -P' "$TAG-copy"
quiet agentvm fork "$TAG-copy" "$TAG-third"
inside 'cat /moved/deep/file' "$TAG-third"

quiet engine stop -t 0 "$TAG-copy" "$TAG-third"
said agentvm prune "$TAG-third"
quiet engine rm "$TAG-copy" "$TAG-third"
said agentvm prune "$TAG-copy"
said agentvm prune "$TAG-third"
engine images --all --quiet | sort | diff before -
