# An engine disk whose first block is zero is refused, and the command in the refusal repairs it.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
mkdir store
with_disk() { run --privileged --memory 256m -v "$PWD/store:/var/lib/docker" "$BUSYBOX" sh -c "$1"; }
with_disk 'mkdir /var/lib/docker/deep; echo precious >/var/lib/docker/deep/file; sync'
dd if=/dev/zero of=store/agentvm-disk-v1.ext4 bs=4096 count=1 conv=notrunc status=none
with_disk 'echo started' 2>refusal || grep -o 'the engine disk .*`' refusal
read -ra repair < <(cut -d'`' -sf2 refusal)
(cd store && status "${repair[@]}" | tail -n 1)
with_disk 'cat /var/lib/docker/deep/file'
