# The owner's branches and the objects that they need outlast a rewind, whoever has packed them.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
export GIT_{AUTHOR,COMMITTER}_NAME=owner GIT_{AUTHOR,COMMITTER}_EMAIL=owner@example.com
quiet git init --initial-branch main project
cd project
echo one >file
git add file
quiet git commit -m one
git branch old
quiet start --name "$TAG" --memory 256m -v "$PWD:/workspace" -w /workspace "$DEV" sleep 86400
inside 'git config --global user.name guest; git config --global user.email guest@example.com'
quiet agentvm snapshot "$TAG"
guest_commits() { inside "echo $1 >file; git commit -qam $1"; }
# check OPTION...: rewinds, and shows where each branch is.
check() {
    quiet agentvm rewind "$@"
    git fsck --no-dangling --no-progress 2>&1
    git for-each-ref --format '%(refname:short)=%(subject)' refs/heads | xargs
}

guest_commits two
git branch mine
check "$TAG"
cat file

guest_commits three
git branch packed/by-guest
inside 'git gc -q'
check "$TAG"

guest_commits four
inside 'git gc -q; git branch -qD old'
git branch packed/by-owner
git pack-refs --all
check --force "$TAG"

guest_commits five
git branch wrecked
inside 'rm -rf .git'
check --force "$TAG"

# What nothing refers to any more may be pruned, and is back when the rewind is taken back.
guest_commits six
check "$TAG"
git gc -q --prune=now
check --force "$TAG" before-rewind-5
