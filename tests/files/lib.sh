# shellcheck shell=bash disable=SC2034
# What the file-system cases add to the parity cases' library.
# shellcheck source=tests/manual/blocks.sh
. "${BASH_SOURCE[0]%/*}/../manual/blocks.sh"

# Options that give the dev image the programs of the larger root, which is the same Debian release.
TOOLS=(-v "$FILES/tools/bin:/tools:ro")
for path in /usr /etc/{alternatives,containers,group,passwd}; do
    TOOLS+=(-v "$FILES/root$path:$path:ro")
done

# What stands for the docker:dind image and its entry point, before the word `dockerd`. /base holds busybox.
DIND=("${TOOLS[@]}" -v "$AGENTVM_TEST_IMAGES/busybox:/base:ro" "$DEV" sh -ec '
    # A cgroup with processes cannot give controllers to its children.
    if cd /sys/fs/cgroup && test -e cgroup.controllers; then
        mkdir init; echo $$ >init/cgroup.procs; sed "s/[a-z]*/+&/g" cgroup.controllers >cgroup.subtree_control
    fi
    # dockerd gives a containerd of its own 15 s to start, which an emulated CPU can miss.
    containerd --root /var/lib/docker/containerd &
    until test -S /run/containerd/containerd.sock; do sleep 1; done
    exec "$0" --containerd /run/containerd/containerd.sock')

# As the parity cases' await, but slower: these cases wait for minutes, and the polling would starve them.
await() {
    local deadline=$((SECONDS + 30 * SLOW))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: $*" >&2 && return 1; }
        sleep 1
    done
}

# slow_fs: mounts slow_fs.py at ./slow until the case ends. SLOW_FS is its process.
slow_fs() {
    mkdir slow
    python3 "${FILES_LIB%/*}/slow_fs.py" slow >&2 &
    SLOW_FS=$!
    trap 'kill -KILL $SLOW_FS; umount --lazy slow' EXIT
    await test -e slow/plain
}
