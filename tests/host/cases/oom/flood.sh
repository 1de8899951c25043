# On cgroup v2, many kills in the guest make few on the host, and execs work meanwhile.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
c=$(idle --memory 8m --memory-swap 8m "$BUSYBOX")
folder=$(cgroup "$c" memory)
began=$SECONDS
for _ in 1 2 3; do
    engine exec "$c" sh -c 'for n in $(seq 10); do dd if=/dev/zero of=/dev/null bs=16M count=1; done 2>/dev/null; true'
done
engine exec "$c" awk '$1 == "oom_kill" { print ($2 >= 30) }' /sys/fs/cgroup/memory.events
kills() { awk '$1 == "oom_kill" { print $2 }' "$folder/memory.events"; }
await at_least 1 kills
# The pauses double from one second.
count=$(kills)
((1 << (count - 1) > SECONDS - began + 2)) || echo few
