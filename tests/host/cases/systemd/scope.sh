# A container is a systemd scope, whose limits outlast a reload and which goes with the container.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
manager=--system
((EUID == 0)) || manager=--user
c=$(idle --cpus 1.5 "$BUSYBOX")
folder=$(cgroup "$c" cpu)
systemctl $manager is-active "${folder##*/}"
cpu_limit "$folder"
quiet engine update --cpus 1.25 "$c"
systemctl $manager daemon-reload
systemctl $manager show --property CPUQuotaPerSecUSec "${folder##*/}"
cpu_limit "$folder"
engine exec "$c" echo exec
remove "$c"
await prints inactive systemctl $manager is-active "${folder##*/}"
[[ -e $folder ]] || echo removed
