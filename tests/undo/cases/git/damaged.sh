# Commits that git would reject never reach the owner's repository, and do not keep the edits from it.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
repository other
echo private >other/private
commit private other
remember_git
agent "$DEV"
inside 'echo guest >>README; git commit -q -a -m work
    object=.git/objects/$(git rev-parse HEAD:README | sed "s|..|&/|")
    echo forged | git hash-object -w --stdin | sed "s|..|.git/objects/&/|" | xargs -I {} cp -f {} $object'
settled() { quiet outcome diff && quiet accept && git_is_intact && branches; }
settled
quiet accept README
show README

inside 'git update-ref refs/heads/main HEAD~; blob=$(echo text | git hash-object -w --stdin)
    git branch dotgit $(git commit-tree -m dotgit $(printf "100644 blob $blob\t.git\n" | git mktree))'
settled
inside 'git branch -q -D dotgit
    git branch holed $(git commit-tree -m holed $(printf "100644 blob %040d\ta\n" 1 | git mktree --missing))'
settled

# Paths in the guest's repository do not lead to another of the owner's.
private=$(git -C other rev-parse HEAD)
inside "rm .git/refs/heads/holed; echo $private >.git/refs/heads/borrowed
    mkdir -p .git/objects/info; echo $PWD/other/.git/objects >.git/objects/info/alternates"
settled
inside "rm -r .git; echo 'gitdir: $PWD/other/.git' >.git"
settled
inside "rm .git; ln -s $PWD/other/.git .git"
settled
quiet discard
inside 'git log --format=%s'
git -C other log --format=%s | xargs
