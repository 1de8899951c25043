# The example pod runs, each container on its own kernel, and the node counts its overhead.
# It is started as the page on Kubernetes shows, and setup has written the keys that the page lists.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
shown docs/kubernetes.md 'BinaryName' >keys
sed -i "/^$/d; s|/usr/local/bin/agentvm|$AGENTVM_TEST_BINARY|" keys
! grep -qx 'version = 3' /etc/containerd/config.toml || sed -i 's/grpc\.v1\.cri/cri.v1.runtime/' keys
sed -n '/runtimes\.agentvm\]$/,$p' /etc/containerd/config.toml | grep -xFf keys | head -n "$(wc -l <keys)" |
    diff keys - && echo "the page's keys"

ln -s "$MANUAL/examples" .
type_in docs/kubernetes.md '^kubectl apply' >answer
check_kernel "$(sed -n '$s/^Hello from Linux //p' answer)"
running hello web client
await said hello client Hello
check_kernel "$(kubectl logs hello --container client | sed -n '1s/^Hello from Linux //p')"
for name in web client; do inside hello $name cat /proc/sys/kernel/random/boot_id; done | sort -u | wc -l
agentvm ls | awk '$3 == "kubernetes" { print $1, $5 }' | sort
field hello .spec.overhead.memory
echo "the pod's limit: $(($(cat "$(pod_memory hello)"/memory.{max,limit_in_bytes} 2>/dev/null) >> 20)) MiB"
