# `diff` works beside a guest whose files come and go.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
agent "$BUSYBOX"
inside 'echo lasting >lasting'
engine exec --detach "$TAG" sh -c 'while :; do
    mkdir tmp; for n in $(seq 40); do echo $n >tmp/$n; done; mv tmp gone; rm -r gone; touch /tmp/began; done' >&2
await inside 'test -e /tmp/began'
for _ in $(seq 20); do
    for form in --stat --; do
        agentvm diff "$form" "$TAG" >listed || echo "diff $form failed"
        grep -q lasting listed || echo "diff $form left out a file"
    done
done | sort -u
changes lasting
