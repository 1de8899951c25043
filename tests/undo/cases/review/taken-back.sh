# The last `accept` or `discard` can be undone, unless one of its paths has changed since.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$BUSYBOX"
inside 'sed -i 1s/1/guest/ src/main.c; rm -r src/deep; mkdir new; echo new >new/file; chmod +x README'
echo owner >>project/src/main.c
cp -a project before
quiet accept
uncounted accept --undo
status diff -r before project
stat -c %a project/README
changes
outcome accept --undo

quiet discard
inside 'ls | xargs; sed -n "1p;\$p" src/main.c | xargs'
uncounted discard --undo
inside 'cat new/file; sed -n "1p;\$p" src/main.c | xargs'
changes
discard README new/file
inside 'echo since >>README'
discard --undo
inside 'xargs <README; test ! -e new/file'

reviewed
quiet accept
echo since >>project/src/main.c
before=$(fingerprint project)
accept --undo
[[ $(fingerprint project) == "$before" ]]
sed -n '1p;21,$p' project/src/main.c | xargs
