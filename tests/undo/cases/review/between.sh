# `diff --from` shows what changed since a snapshot, or between two.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
echo base >project/file
agent "$BUSYBOX"
inside 'echo one >>file; echo early >early'
quiet agentvm snapshot "$TAG" one
inside 'echo two >>file; rm early'
quiet agentvm snapshot "$TAG" two
inside 'echo late >late'
changes --from one --to two
changes --from two
agentvm diff "$TAG" --from one /workspace/file | grep '^[-+ ][a-z]'
outcome diff --from missing
named missing
