# A pod's memory is raised and lowered in place, with no restart.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod resized <<'END'
containers:
- name: main
  image: IMAGE
  command: [sleep, '86400']
  resources: {limits: {memory: 64Mi}, requests: {memory: 32Mi}}
END
running resized main
limit() { inside resized main sh -c 'cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes'; }
resize() {
    quiet kubectl patch pod resized --subresource resize \
        --patch '{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "'"$1"'Mi"}}}]}}'
    await prints $(($1 << 20)) limit
}
resize 1024
inside resized main sh -c 'dd if=/dev/zero of=/dev/null bs=300M count=1 2>/dev/null && echo "it has the memory"'
resize 768
state resized main .restartCount
