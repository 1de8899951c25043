# Work that only a tag or a worktree holds outlasts the container's exit, although no file or branch has changed.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$DEV"
restart() { quiet engine restart --time 0 "$TAG"; }

inside 'git switch -q --detach; git commit -q --allow-empty -m tagged; git tag mark; git switch -q main'
restart
inside 'git log -1 --format=%s mark'
quiet discard

inside 'git tag; git worktree add -q --detach /tmp/tree; cd /tmp/tree; git commit -q --allow-empty -m aside'
restart
inside 'git -C /tmp/tree log -1 --format=%s'
