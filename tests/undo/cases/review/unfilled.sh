# A large file that the guest has not read yet still has the host's bytes after `discard --undo`.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
echo first >project/large
truncate --size 257M project/large
agent "$BUSYBOX"
inside 'echo edit >README'
echo more >>project/large
uncounted discard
uncounted discard --undo
inside 'cat README; head -c 6 large'
