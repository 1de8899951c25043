# The guest's commits are listed, and arrive on branches of their own beside its net changes.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
remember_git
agent "$DEV"
inside 'git switch -q -c side; echo side >side; git add side; git commit -q -m aside; git switch -q main
    echo stashed >>README; git stash -q
    echo one >>README; git commit -q -a -m one; echo loose >loose'
reviewed
sed '/^diff /,$d' patch | grep '^# ' | grep -ow -e one -e aside | sort -u | xargs
owner apply --check ../patch
agentvm diff --json "$TAG" | python3 -c 'import json, sys
for commit in json.load(sys.stdin)["commits"]:
    if commit["subject"] == "one":
        print(sorted(commit), commit["branch"], "Agent" in commit["author"], commit["id"])' >listed
accept loose
branches
accept
branches | sed 's/WIP[^,]*/WIP/'
sed "s/$(owner rev-parse "agentvm/$TAG")/ID/" listed
owner status --short --branch
git_is_intact

# A commit that was made after the diff is not let through.
reviewed
inside 'echo unread >unread; git add unread; git commit -q -m unread; rm unread'
accept
branches | grep NAME:
quiet discard
inside 'git log --format=%s | grep -c unread || true'
