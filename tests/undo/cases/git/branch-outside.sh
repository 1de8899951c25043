# `accept --branch` refuses an ignored file that no repository can take, and the file stays under review.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
echo '*.pdf' >project/.gitignore
agent "$BUSYBOX"
inside 'echo report >report.pdf'
reviewed --ignored
accept --branch --ignored
named report.pdf
quiet engine stop -t 0 "$TAG"
accept --ignored
show report.pdf
