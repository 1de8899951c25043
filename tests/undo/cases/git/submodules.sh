# A submodule and a nested repository work in the guest, and each gets its own commits back.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
repository library
owner -c protocol.file.allow=always submodule --quiet add ../library lib
commit submodule
repository project/nested
remember_git
agent "$DEV"
inside 'git status --short; git submodule status | wc -l
    for folder in lib nested; do echo guest >>$folder/README; git -C $folder commit -q -a -m "in $folder"; done
    echo 1 >lib/build.log; git commit -q -a -m bump
    git init -q made; echo made >made/file'
changes
uncounted accept
branches
branches project/lib
branches project/nested
[[ $(owner rev-parse "agentvm/$TAG:lib") == "$(git -C project/lib rev-parse "agentvm/$TAG")" ]]
show lib/README nested/README made/file made/.git
git -C project/lib fsck --strict --no-dangling
git -C project/nested fsck --strict --no-dangling
git_is_intact
