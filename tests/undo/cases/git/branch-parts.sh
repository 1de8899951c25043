# What one `accept --branch` has committed stays on a branch, whatever the next one takes.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
committed() { echo "NAME${1-}: $(owner diff --name-only main "agentvm/$TAG${1-}" | xargs)"; }
repository
agent "$DEV"
inside 'for file in a b c d; do echo $file >$file; done'
reviewed
accept --branch a
accept --branch c
uncounted accept --undo
accept --branch b
committed

# The guest no longer has the first.
discard a
reviewed
accept --branch c
committed
committed -2

# Nor does it have the same third.
inside 'echo more >>c'
reviewed
accept --branch d
committed -2
committed -3
owner show "agentvm/$TAG-2:c"

# Nor the fourth, and then it commits.
inside 'rm d'
reviewed
accept --branch b
committed -3
inside 'rm b; git add c; git commit -q -m c'
reviewed
uncounted accept
committed -4
committed -5
