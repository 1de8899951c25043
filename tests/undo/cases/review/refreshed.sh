# After a rewind past a `refresh`, the owner's work does not count as the guest's.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
echo base >project/edited
agent "$BUSYBOX"
quiet agentvm snapshot "$TAG" early
echo owner | tee -a project/edited >project/added
outcome refresh
inside 'echo guest | tee -a edited >>added'
quiet agentvm rewind --force "$TAG" early
rm project/added
echo base >project/edited
changes
accept
show added edited
