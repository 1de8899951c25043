# A sudden allocation on every CPU gets nearly all of the limit, which lies past the devices' addresses.
run --memory 3584m --memory-swap 3584m "$BUSYBOX" sh -c '
    for n in 1 2 3 4; do
        dd if=/dev/zero bs=860M count=1 2>/dev/null | { head -c 1 >/dev/null; touch /tmp/$n; sleep 86400; } &
    done
    until [ "$(ls /tmp | wc -l)" = 4 ]; do sleep 1; done
    test "$(cat /sys/fs/cgroup/memory.current)" -gt $((3440 << 20)) && echo "all of it is in use"
    grep oom_kill /sys/fs/cgroup/memory.events'
