# Where the host has swap, a container may pass its memory limit by what --memory-swap allows.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
# shellcheck source=tests/host/lib.sh
. "${GUEST_LIB%/*}/../host/lib.sh"
only_in_lab
dd if=/dev/zero of=/var/swap bs=1M count=900 status=none
chmod 600 /var/swap
quiet mkswap /var/swap
swapon /var/swap
trap 'swapoff /var/swap' EXIT

c=$(idle --memory 64m --memory-swap 64m --tmpfs /scratch:size=1g --volume "$PWD:/work" "$BUSYBOX")
use_100m() { status engine exec "$c" dd if=/dev/zero of=/dev/null bs=100M count=1 2>/dev/null; }
use_100m
quiet engine update --memory 64m --memory-swap 700m "$c"
use_100m

# This cannot be compressed, and is more than the host lets the sandbox keep in memory.
head -c 10M /dev/urandom >random
engine exec "$c" sh -ec 'for n in $(seq 45); do cp /work/random /scratch/$n; done
    cmp /work/random /scratch/1 && echo "it came back"'
at_least $((50 << 20)) cat "$(cgroup "$c" memory)/memory.swap.current" && echo "the host has swapped"
remove "$c"

run --memory 64m "$BUSYBOX" awk '/^SwapTotal/ { print $2 / 1024, "MiB by default" }' /proc/meminfo
