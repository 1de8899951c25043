# A data_dir that cannot hold edits under review is named as the cause, and nothing is left in it.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
mkdir project lower upper work
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay /var/lib/agentvm
trap 'umount --lazy /var/lib/agentvm' EXIT
{ RUNTIME=agentvm-careful run -v "$PWD/project:/workspace" "$BUSYBOX" true || true; } 2>&1 | grep -o 'review cannot.*Btrfs'
find upper -mindepth 1
