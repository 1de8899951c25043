# --device-write-bps limits the cgroup to which a container's writes are charged.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
disk=$(realpath "/sys/dev/block/$(stat -c %Hd:%Ld "$ENGINE_STORE")")
[[ ! -e $disk/partition ]] || disk=${disk%/*}
number=$(<"$disk/dev")
c=$(idle --device-write-bps "/dev/${disk##*/}:4mb" "$BUSYBOX")
folder=$(cgroup "$c" blkio)
figure() { cat "${@:2}" 2>/dev/null | sed -En "s/^$number ($1)([0-9]+).*/\2/p"; }
figure '.*wbps=|' "$folder"/{io.max,blkio.throttle.write_bps_device}
# Past the host's cache: cgroup v1 charges cached data to whoever flushes it, and any `sync` on the host may come first.
engine exec "$c" dd if=/dev/zero of=/written bs=1M count=2 oflag=direct conv=fsync
await at_least $((2 << 20)) figure '.*wbytes=|Write ' "$folder"/{io.stat,blkio.throttle.io_service_bytes}
echo charged
