# The example's overhead holds its pod: no VM is killed when both containers use all that they may.
# With FIGURES set, appends to that file what the pod held, in MiB.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"

# held FOLDER: the MiB in that cgroup that the host cannot reclaim without swap.
held() {
    local kinds='anon|shmem|kernel' v1=$1/memory.kmem.usage_in_bytes
    if [[ -e $v1 ]]; then kinds='total_rss|total_shmem'; else v1=/dev/null; fi
    awk "NF == 1 || /^($kinds) /"' { sum += $NF } END { print int(sum / 2 ^ 20) }' "$1/memory.stat" "$v1"
}

note() {
    [[ ${FIGURES-} ]] || return 0
    # The kernel's statistics lag.
    sleep 3
    {
        echo "$1: the pod $(held "$memory")"
        for name in web client; do
            echo "$1: $name $(held "$memory"/*"$(state hello $name .containerID | sed 's|.*/||')"*)"
        done
    } >>"$FIGURES"
}

quiet kubectl apply --filename "$EXAMPLES/pod.yaml"
running hello web client
memory=$(pod_memory hello)
note idle
for name in web client; do
    # A buffer that dd cannot get rid of, and then enough of a file to fill the rest with cache.
    inside hello $name sh -ec '{ dd if=/dev/zero bs=112M count=1 | { head -c 1 >/tmp/full; sleep 86400; }; } >/dev/null 2>&1 &
        until test -s /tmp/full; do sleep 1; done
        truncate -s 32M /tmp/file
        cat /tmp/file >/dev/null'
done
note full
for name in web client; do
    inside hello $name awk '$1 == "max" && $2 { print "it reached its limit" }' /sys/fs/cgroup/memory.events
    echo "restarts: $(state hello $name .restartCount)"
done
