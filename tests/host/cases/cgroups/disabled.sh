# A container runs, and takes execs, without a cgroup of its own.
# Podman only: Docker has no such option.
c=$(idle --cgroups disabled "$BUSYBOX")
engine exec "$c" echo runs
grep -c "$c" "/proc/$(inspect "$c" .State.Pid)/cgroup" || true
