# A fork has edits and commits of its own, and both outlive their containers and a `prune`.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
remember_git
agent "$DEV"
inside 'echo both >both; git add -A; git commit -q -m both'
quiet agentvm fork "$TAG" "$TAG-copy"
inside 'git switch -q --detach; echo copy >copy; git add -A; git commit -q -m copy' "$TAG-copy"
inside 'rm both; git commit -q -a -m "no net change"; git status --short'
quiet engine rm --force "$TAG" "$TAG-copy"
quiet agentvm prune
changes
accept
agentvm accept "$TAG-copy" | grep ^accepted
show both copy
branches | grep -v @
git_is_intact
