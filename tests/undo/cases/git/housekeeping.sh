# `git status` and `git gc` on either side are no conflict, and cost neither side a commit.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
unpushed
owner pack-refs --all
echo unpushed >>project/README
commit unpushed
agent "$DEV"
inside 'touch README; git status --short; git gc -q; echo guest >new'
touch project/README
GIT_OPTIONAL_LOCKS=1 owner status --short
owner branch --quiet -D mine
remember_git
reviewed
accept
# The owner follows the advice that comes with a conflict.
mapfile -t conflicts < <(sed -n 's/^conflict //p' stdout)
((${#conflicts[@]} == 0)) || { discard "${conflicts[@]}" && accept; }
branches
git_is_intact

# The guest builds on a commit that the owner's repository has lost meanwhile.
owner reflog expire --expire=now --all
owner gc --quiet --prune=now
remember_git
inside 'git switch -q mine; git add new; git commit -q -m continued; git fsck --no-dangling'
reviewed
uncounted accept --branch
branches
git_is_intact
