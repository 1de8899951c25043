# A linked worktree, whose repository is outside the mount, is a working repository for the guest.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
owner worktree add --quiet -b feature ../linked
echo staged >linked/staged
git -C linked add staged
remember_git
link=$(<linked/.git)
PROJECT=linked agent "$DEV"
inside 'git status --short --branch; echo guest >>README; git commit -q -a -m work; git switch -q main; git switch -q -'
changes
accept
branches
git -C linked status --short --branch
[[ $(<linked/.git) == "$link" ]]
git_is_intact
