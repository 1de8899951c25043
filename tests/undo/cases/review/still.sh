# The guest's files stand still while the owner works, until `refresh` or a start with no edits left.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository upstream
mkdir upstream/docs
echo unread >upstream/docs/page
commit docs upstream
git clone --quiet upstream project
seq 5 >project/grown
agent "$BUSYBOX"
inside 'cat grown README src/deep/notes >/dev/null; ls -R src >/dev/null'
seq 6 9 >>project/grown
git -C upstream mv src/deep/notes src/deep/pulled
echo pulled | tee upstream/{README,docs/page} >>upstream/src/main.c
commit second upstream
owner pull --quiet
inside 'cat README docs/page src/deep/* 2>&1 | xargs; ls src/deep; tail -n 1 src/main.c
    { echo guest; cat grown; } >/tmp/next; cat /tmp/next >grown; xargs <grown'
changes
accept
show grown README

inside 'sed -i 1s/1/one/ src/main.c'
quiet engine restart -t 0 "$TAG"
inside 'cat README; head -n 1 src/main.c'
outcome refresh
inside 'cat README; ls src/deep; sed -n "1p;\$p" src/main.c; xargs <grown'
changes
accept

echo newest >project/README
quiet engine restart -t 0 "$TAG"
inside 'cat README'
