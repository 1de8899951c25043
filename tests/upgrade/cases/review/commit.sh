# A commit that the release held arrives as a branch, and nothing else of the guest's .git does.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
repository
RUNTIME=agentvm-careful edit_under_review "$DEV"
commit=$(inside 'cd /workspace; git add src; git config user.name Guest; git config user.email guest@example.com
    git commit --quiet --message="by the guest"; echo false >.git/hooks/pre-commit; git rev-parse HEAD')
quiet engine rm --force "$TAG"
upgrade
accept_whole
[[ $(git -C project rev-parse "agentvm/$TAG") == "$commit" ]]
git -C project log --format=%s "agentvm/$TAG"
git -C project log --format='%s on %D' --decorate-refs=refs/heads/main
git -C project fsck --no-dangling
cmp {original,project}/.git/config
diff -r {original,project}/.git/hooks
