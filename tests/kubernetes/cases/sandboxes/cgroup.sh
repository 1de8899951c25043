# Every host process of a sandbox is in its pod's cgroup, whichever driver containerd uses.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod placed <<<'containers: [{name: main, image: IMAGE}]'
running placed main
monitor=$(agentvm --root /run/containerd/runc/k8s.io state "$(state placed main .containerID | sed 's|.*/||')" | jq .pid)
find "$(pod_memory placed)" -name cgroup.procs -exec cat {} + >members
pgrep --ns "$monitor" --nslist pid >sandbox
grep -qx "$monitor" sandbox
grep -vxFf members sandbox || echo "all are in the pod's cgroup"
