# When root accepts, the new files and objects belong to the repository's owner.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
chown -R 1000:1000 project
agent "$DEV" --user 1000:1000
inside 'mkdir new; echo new >new/file; echo more >>README; git add -A; git commit -q -m work'
uncounted accept
find project ! -uid 1000 -o ! -gid 1000
git --git-dir project/.git log --format=%s "agentvm/$TAG" | xargs
show new/file
