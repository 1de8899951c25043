# Two agents work on one repository while its owner commits, and everyone's work gets in.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$DEV"
sed -i s/^10$/owner/ project/src/main.c
commit early
NAME=$TAG-b agent "$DEV"
inside 'sed -i s/^1$/first/ src/main.c; echo a >a; git add -A; git commit -q -m "by a"'
inside 'sed -i s/^20$/second/ src/main.c; echo b >b; git add -A; git commit -q -m "by b"' "$TAG-b"
echo late >>project/README
commit late
owner gc --quiet --prune=now
remember_git

reviewed
quiet agentvm diff "$TAG-b"
agentvm accept "$TAG" >&2 &
first=$!
agentvm accept "$TAG-b" >&2
wait $first
grep '[a-z]' project/src/main.c | xargs
show a b README
branches
git_is_intact

# The branches merge to the same files.
owner add --all
accepted=$(owner write-tree)
owner reset --quiet --hard
quiet owner merge --quiet --no-edit "agentvm/$TAG" "agentvm/$TAG-b"
status owner diff --exit-code "$accepted" HEAD
