# Deleting a pod runs preStop, sends SIGTERM, and kills what outlasts the grace period. Nothing is left.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod job <<'END'
restartPolicy: Never
containers:
- {name: job, image: IMAGE, command: [sh, -c, 'uname -r; printf "last words" >/dev/termination-log; exit 7']}
END
await prints Failed field job .status.phase
check_kernel "$(kubectl logs job)"
state job job ".state.terminated['exitCode','message']"

pod ending <<END
terminationGracePeriodSeconds: $((SLOW * 2))
volumes: [{name: notes, hostPath: {path: $PWD}}]
containers:
- name: polite
  image: IMAGE
  command: [sh, -c, 'trap "echo SIGTERM >>/notes/order; exit" TERM; sleep 86400 & wait']
  lifecycle: {preStop: {exec: {command: [sh, -c, 'echo preStop >>/notes/order']}}}
  volumeMounts: [{name: notes, mountPath: /notes}]
- {name: deaf, image: IMAGE}
END
running ending polite deaf
began=$SECONDS
quiet kubectl delete pods job ending
((SECONDS - began >= SLOW * 2)) && echo "the grace period was kept"
cat order
leftovers() {
    pgrep --list-name 'agentvm|qemu|shim'
    find /sys/fs/cgroup -type d -path '*/kubepods/*pod*'
    find /run/containerd/runc/k8s.io -mindepth 1
}
await prints '' leftovers
echo "nothing is left"
