# What the guest does in a folder after it was accepted is still there after a stop and a start.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
agent "$BUSYBOX"
inside 'mkdir -p new/sub; for file in kept removed renamed sub/file; do echo $file >new/$file; done'
quiet accept
inside 'rm -r new/removed new/sub; mv new/renamed new/moved'
quiet engine stop -t 0 "$TAG"
changes
quiet engine start "$TAG"
inside 'find new | sort | xargs'
quiet accept
(cd project && find new | sort | xargs)
