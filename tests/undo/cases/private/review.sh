# A private folder is no part of a review, and one with files that git tracks is refused.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
export RUNTIME=agentvm-private-reviewed
repository
mkdir -p project/node_modules project/web
echo mine >project/node_modules/mine
agent "$DEV"
inside 'ls node_modules; touch node_modules/new web/build/new; echo more >>README; git status --short'
changes --ignored
accept --ignored
discard
inside 'ls node_modules'
find project/{node_modules,web} | sort
mkdir project/web/build && touch project/web/build/tracked && commit tracked
refused web/build/tracked -v "$PWD/project:/workspace"
refused directory -v "$PWD/project/src:/one" -v "$PWD/project/web:/two"
