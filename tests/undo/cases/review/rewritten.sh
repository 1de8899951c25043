# A file that is half rewritten does not reach the owner as a mix of two versions.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
printf '%s\n' old old >project/data
agent "$BUSYBOX"
engine exec --detach "$TAG" sh -ec 'echo whole >other; exec 3<>data; echo new >&3; touch /tmp/began
    until [ -e /tmp/go ]; do echo new 1<>data; done; echo new >&3; exec 3>&-; touch /tmp/ended' >&2
await inside 'test -e /tmp/began'
accept
show data other
inside 'touch /tmp/go'
await inside 'test -e /tmp/ended'
reviewed
accept
show data
