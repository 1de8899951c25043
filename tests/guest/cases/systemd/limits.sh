# A container that may write to its cgroups can make groups, but cannot raise its own limits.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
script --volume /sys/fs/cgroup:/sys/fs/cgroup --memory 200m --pids-limit 50 <<'END'
cd /sys/fs/cgroup
mkdir unit && echo made a group
for file in memory.max pids.max; do echo max >$file && echo "$file: raised" || echo "$file: refused"; done
END
