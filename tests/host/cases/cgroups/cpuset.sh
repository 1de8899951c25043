# --cpuset-cpus binds every thread on the host, and the container counts only those CPUs.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
c=$(idle --cpuset-cpus 0 "$BUSYBOX")
engine exec "$c" nproc
while read -r pid; do
    awk '$1 == "Cpus_allowed_list:" { print $2 }' "/proc/$pid"/task/*/status || true
done <"$(cgroup "$c" cpuset)/cgroup.procs" | sort -u
