# The guest can commit in an empty, a shallow or a borrowing repository, whatever state its owner left it in.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
repository origin
echo more >>origin/README
commit second origin
git init --quiet --initial-branch main project/empty
git clone --quiet --depth 1 "file://$PWD/origin" project/shallow
git clone --quiet --shared origin project/borrowing
for name in detached locked split; do git clone --quiet origin "project/$name"; done
git -C project/detached switch --quiet --detach HEAD~
touch project/locked/.git/index.lock
git -C project/split update-index --split-index
remember_git
agent "$DEV"
inside 'for name in *; do
    (cd $name; git status --short; echo guest >new; git add new; git commit -q -m work; git fsck --no-dangling)
done'
accept
for name in project/*; do
    echo "${name#*/}: $(git -C "$name" log --format=%s "agentvm/$TAG" | xargs)"
    git -C "$name" fsck --strict --no-dangling
done
git_files | diff git-files -
