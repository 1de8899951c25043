# On cgroup v2, the engine hears at once when the limit kills a child, and the container goes on as it was.
# Docker only: Podman has no such event.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
c=$(idle --memory 64m --memory-swap 64m "$BUSYBOX")
folder=$(cgroup "$c" memory)
quiet engine exec --detach "$c" sleep 86400
status engine exec "$c" dd if=/dev/zero of=/dev/null bs=128M count=1
heard() { engine events --since 0 --until "$(date +%s)" --filter "container=$c" --filter event=oom | grep .; }
await heard
await prints "$folder" find "$folder" -type d
engine exec "$c" pidof sleep | wc -w
[[ $(cgroup "$c" memory) != "$folder" ]] || echo "in its own cgroup"
