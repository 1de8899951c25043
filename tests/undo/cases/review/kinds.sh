# Files, folders and links can take each other's places, and `accept` follows no link out of the project.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir -p project/{folder,linked,crowded} elsewhere
for file in file folder/a linked/a crowded/a script; do echo old >project/$file; done
echo elsewhere >elsewhere/a
ln -s ../elsewhere project/link
agent "$BUSYBOX"
inside 'rm -r file folder link; mkdir file link empty; echo new | tee file/a folder link/a >"odd
name"; chmod 4755 script; mkfifo pipe'
reviewed
uncounted accept
show file/a folder link/a
[[ -d project/empty && ! -L project/link && -f project/$'odd\nname' && ! -e project/pipe ]]
stat -c %a project/script

inside 'echo guest | tee linked/a >linked/b; rm -r crowded; echo guest >crowded'
rm -r project/linked
ln -s ../elsewhere project/linked
echo owner >project/crowded/b
reviewed
before=$(fingerprint project)
accept linked | grep -o 'status.*'
accept crowded | grep -o 'status.*'
[[ $(fingerprint project) == "$before" ]]
quiet discard
inside 'readlink linked; ls crowded | xargs'
grep -r . elsewhere
