# A PATH means what it means to git: it starts from the current folder, and may be a glob.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$BUSYBOX"
inside 'for file in README top.c src/main.c src/README src/deep/notes src/deep/util.c; do echo $file >>$file; done'
(cd project/src/deep && discard .)
changes
inside 'echo util >src/deep/util.c'
changes '*.c'
changes src ':!*.c'
changes /workspace/src/deep "$PWD/project/README"
changes sr | grep -o 'src/main.c' || echo "a part of a name matches nothing"
cd project/src
changes README
changes '*.c'
changes ../top.c :/README
changes
accept README
discard . ':!deep'
discard missing
changes
show README src/README
