# Each launch sees the owner's present work, keeps what was not accepted, and works in a linked worktree.
# shellcheck source=tests/launch/lib.sh disable=SC2016
. "$LAUNCH_LIB"

IMAGE=$DEV
git config user.name Owner
git config user.email owner@example.org
git worktree add --quiet -b feature ../tree
cd ../tree

guest 'git branch --show-current; mkdir node_modules; echo x >node_modules/x; echo one >one; git add one; git commit -qm agent' 2>&1 | tidy
agentvm accept shell-tree 2>&1
git log --format=%s agentvm/shell-tree

echo "-- the owner's commits arrive, and the installed packages stay"
echo mine >mine
commit owner
guest 'git log --format=%s; git status --short; cat node_modules/x; sed -i 1s/.*/guest/ src/main.c' 2>/dev/null

echo "-- kept edits are merged with the owner's"
sed -i '$s/.*/owner/' src/main.c
guest 'sed -n "1p;\$p" src/main.c' 2>/dev/null

echo "-- and a conflict is named"
sed -i 1s/.*/owner/ src/main.c
guest 'head -n 1 src/main.c' 2>&1 | tidy
echo "-- stashes and tags outlast an accept"
agentvm discard shell-tree >/dev/null
guest 'for n in 1 2; do echo $n >>mine; git stash -q; done; git tag mark' 2>/dev/null
agentvm accept shell-tree &>/dev/null
guest 'git stash list | wc -l; git tag' 2>/dev/null
git -C ../project fsck --no-progress --no-dangling
