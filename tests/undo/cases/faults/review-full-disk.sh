# On a full disk a start under review leaves nothing behind, and an `accept` can be run again.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
mount -t tmpfs -o size=8m data project
mount -t tmpfs -o size=32m,mode=700 data /var/lib/agentvm
trap 'engine rm --force "$TAG" >&2; umount --lazy /var/lib/agentvm project' EXIT
head -c 3M /dev/urandom >project/blob
old=$(md5sum <project/blob)
head -c 31M /dev/zero >/var/lib/agentvm/ballast
refused room -v "$PWD/project:/workspace"
rm /var/lib/agentvm/ballast
find /var/lib/agentvm -name blob

agent "$BUSYBOX"
new=$(inside 'echo more >>blob; md5sum <blob')
head -c 4M /dev/zero >project/ballast
accept
named space
[[ $(md5sum <project/blob) == "$old" ]]
rm project/ballast
ls -A project
accept
[[ $(md5sum <project/blob) == "$new" ]]
