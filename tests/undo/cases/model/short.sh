# Whatever the owner and the guest do, review loses none of the owner's work and lets nothing unshown through.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
model "${MODEL_SEED:-1}" "${MODEL_STEPS:-41}"
echo passed
