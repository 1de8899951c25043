# A patch that was not read to its end has shown nothing, and a restart does not make `accept` forget a `diff`.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
agent "$BUSYBOX"
changes
quiet engine restart -t 0 "$TAG"
inside 'echo unread >restarted'
accept
inside 'seq 100000 >long; echo unread >rest'
agentvm diff "$TAG" | head -n 1
accept
show rest restarted
