# A rewind past an `accept` leaves the owner's folder alone, and no later `accept` takes that work back.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$DEV"
quiet agentvm snapshot "$TAG" clean
inside 'echo guest >>README; echo new >new; git add -A; git commit -q -m work'
quiet accept
owner branch kept "agentvm/$TAG"
before=$(fingerprint project)
quiet agentvm rewind --force "$TAG" clean
[[ $(fingerprint project) == "$before" ]]
inside 'git log --format=%s; git status --short; git fsck --no-dangling; echo later >later'
remember_git
changes
accept
show README new later
branches | grep -v ^agentvm/
git_is_intact
