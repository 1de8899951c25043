# `accept --branch` leaves the working tree alone, and never moves a branch that the owner has taken over.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$DEV"
inside 'echo one >>README; git commit -q -a -m one; echo loose >loose; rm src/deep/notes; echo 1 >build.log'
remember_git
reviewed
uncounted accept --branch
owner status --short --ignored
git_is_intact
owner diff --name-status "agentvm/$TAG~" "agentvm/$TAG"
owner log --format=%s "agentvm/$TAG~" | xargs

owner switch --quiet "agentvm/$TAG"
echo owner >project/owner
commit owner
owner switch --quiet main
inside 'git add -A; git commit -q -m two'
reviewed
uncounted accept --branch
owner log -1 --format=%s "agentvm/$TAG"
branches | grep NAME-2

owner switch --quiet "agentvm/$TAG-2"
inside 'echo three >>README; git commit -q -a -m three'
reviewed
uncounted accept --branch
owner status --short
branches | grep NAME-

# The guest goes on from where it was.
owner switch --quiet main
quiet engine restart -t 0 "$TAG"
inside 'git log -1 --format=%s; cat loose'
