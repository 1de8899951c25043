# A container with a memory limit has an OOM reporter, which is jailed in its cgroup's folder and ends with it.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
c=$(idle --memory 128m "$BUSYBOX")
folder=$(cgroup "$c" memory)
reporter=/proc/$(pgrep --exact agentvm-oom | grep -Fxf "$folder/cgroup.procs")
await grep -q '^Seccomp:.2' "$reporter/status"
grep -E '^(CapPrm|CapBnd|NoNewPrivs|Seccomp):' "$reporter/status" | xargs
[[ ! $reporter/root -ef $folder ]] || echo "its root is the cgroup"
readlink "$reporter"/fd/* | sed -E 's/:.*//; s|.*/||' | sort | xargs
remove "$c"
await test ! -e "$reporter/root/cgroup.procs"
