# shellcheck shell=bash
# What the Kubernetes cases add to the parity cases' library. They run one at a time.
# shellcheck source=tests/manual/blocks.sh
. "${BASH_SOURCE[0]%/*}/../manual/blocks.sh"

# As the parity cases' await, but slower: each kubectl takes CPU that the pods need.
await() {
    local deadline=$((SECONDS + 20 * SLOW))
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS >= deadline)); then
            echo "gave up waiting for: $*" >&2
            kubectl get events --sort-by .lastTimestamp | tail -n 12 >&2
            return 1
        fi
        sleep $((SLOW / 3))
    done
}

# pod NAME: makes it from the spec on standard input. IMAGE there stands for the image.
pod() {
    quiet kubectl create --filename - <<END
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  runtimeClassName: $RUNTIME
$(sed 's/^/  /; s/IMAGE/busybox:stable/')
END
}

# field POD PATH
field() { kubectl get pod "$1" --output "jsonpath={$2}{'\n'}"; }

# state POD CONTAINER PATH: a field of that container's status.
state() { field "$1" ".status.containerStatuses[?(@.name=='$2')]$3"; }

# inside POD CONTAINER COMMAND...
inside() { kubectl exec "$1" --container "$2" -- "${@:3}"; }

# said POD CONTAINER PATTERN: a line of its log matches.
said() { kubectl logs "$1" --container "$2" | grep -q -- "$3"; }

# check_kernel RELEASE: fails unless it is the one that $RUNTIME should give.
check_kernel() {
    if [[ $RUNTIME == runc ]]; then [[ $1 == "$(uname -r)" ]]; else [[ $1 == *-agentvm ]]; fi ||
        { echo "$RUNTIME gave the kernel '$1'" >&2 && return 1; }
}

# running POD CONTAINER...: waits for each, and checks its kernel.
running() {
    local name
    for name in "${@:2}"; do
        await prints true state "$1" "$name" .started
        check_kernel "$(inside "$1" "$name" uname -r)"
    done
}

# pod_memory POD: the folder of its memory cgroup, which holds those of its containers.
pod_memory() {
    # systemd writes the dashes of its id as underscores.
    find /sys/fs/cgroup -regex ".*pod$(field "$1" .metadata.uid | tr - .)[^/]*/memory.stat" -printf '%h\n'
}
