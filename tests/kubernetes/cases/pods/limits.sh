# A container that passes its memory limit is OOMKilled, and a larger one in the same pod runs on.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod limited <<'END'
restartPolicy: Never
containers:
- name: large
  image: IMAGE
  command: [sh, -c, 'dd if=/dev/zero bs=400M count=1 | { head -c 1 >/dev/null; echo full; sleep 86400; }']
  resources: {limits: {memory: 448Mi}}
- name: small
  image: IMAGE
  command: [sh, -c, 'until test -e /tmp/go; do sleep 1; done; exec dd if=/dev/zero of=/dev/null bs=256M count=1']
  resources: {limits: {memory: 64Mi, cpu: 900m}, requests: {cpu: 10m}}
END
running limited large small
inside limited small sh -c 'cd /sys/fs/cgroup
    cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes
    cat cpu.max 2>/dev/null || cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us | xargs'
await said limited large full
inside limited small touch /tmp/go
await prints 137 state limited small .state.terminated.exitCode
state limited small .state.terminated.reason
inside limited large echo "the other runs on"
