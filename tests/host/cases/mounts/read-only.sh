# Nothing below a read-only mount can be written, nor can a source that is read-only on the host,
# even by a container that makes its own mounts writable.
mkdir -p outer/below locked
mount -t tmpfs none outer/below
mount --bind -o ro locked locked
trap 'umount --lazy outer/below locked' EXIT
run --privileged -v "$PWD/outer:/outer:ro" -v "$PWD/locked:/locked" "$BUSYBOX" sh -c '
    for at in /outer /outer/below /locked; do
        mount -o remount,bind,rw $at 2>/dev/null
        touch $at/new 2>&1
    done; true'
find outer locked -type f
