# What `diff` has shown needs no second one after its accept is undone, unless it has changed.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$BUSYBOX"
inside 'echo 1 >one; echo 2 >two; echo 3 >three'
changes
accept one two
uncounted accept --undo
inside 'echo more >>two'
accept
show one two three
