# A copy is confined as its original is: now, for an exec, and after a restart.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
# The image that a fork commits has the case's label, and is removed with it.
project
echo '{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["symlink", "symlinkat"], "action": "SCMP_ACT_ERRNO"}]}' >filter.json
counter --network none --read-only --tmpfs /tmp:mode=1777 --cap-drop all --cap-add chown --user 5:6 --group-add 7 \
    --security-opt no-new-privileges --security-opt "seccomp=$PWD/filter.json" --pids-limit 50 --cpus 1 \
    --ulimit nofile=500:600 --ulimit nproc=700:700 --sysctl kernel.shmmax=5000 --env KEPT=yes \
    -v "$PWD/project:/workspace:ro" -v /unnamed
quiet engine update --cpus 0.75 "$TAG"
count
quiet agentvm fork "$TAG" "$TAG-copy"
count "$TAG-copy"

rights() {
    inside 'ls /sys/class/net | grep -c eth || true; id -u; id -G; echo "$KEPT"; ulimit -n; cat /proc/sys/kernel/shmmax
        grep -E "^(CapBnd|NoNewPrivs)" /proc/self/status; cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/memory.max
        for path in /new /workspace/new; do touch $path 2>&1 || true; done; ln -s a /tmp/link 2>&1 || true' "$1"
}
rights "$TAG" | tee original
rights "$TAG-copy" | diff original -
engine inspect --format '{{.HostConfig.NanoCpus}} {{.HostConfig.NetworkMode}} {{.HostConfig.ReadonlyRootfs}}' "$TAG-copy"
quiet engine restart -t 0 "$TAG-copy"
rights "$TAG-copy" | diff original -
