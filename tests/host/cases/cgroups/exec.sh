# The host's process for an exec is in the container's cgroup.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
c=$(idle "$BUSYBOX")
members() { wc -l <"$(cgroup "$c" cpu)/cgroup.procs"; }
before=$(members)
quiet engine exec --detach "$c" sleep 86400
await at_least $((before + 1)) members
echo joined
