# The same as `short`, with more seeds and more steps.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
for seed in 2 3 4 5 6; do model "$seed" 123; done
echo passed
