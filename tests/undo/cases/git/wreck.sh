# Nothing that the guest does to its repository happens to the owner's.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
unpushed
remember_git
agent "$DEV"
inside 'git branch -q -D mine; git stash clear; git switch -q -c other; git tag v1; git config user.name Guest
    mkdir -p .git/hooks; echo "exit 1" >.git/hooks/pre-commit; : >.git/index.lock; echo one >>README'
changes
accept
git_is_intact
show README

inside 'rm -rf .git; echo two >>README'
changes
accept
inside 'git init -q -b main; git add -A; git commit -q -m anew'
changes
accept
quiet accept --flagged
git_is_intact
branches
owner stash list --format=%gd
