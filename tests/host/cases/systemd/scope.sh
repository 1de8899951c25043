# A container is a systemd scope, whose limits outlast a reload and which goes with the container.
# An annotation can say when it stops.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
manager=--system
((EUID == 0)) || manager=--user
c=$(idle --cpus 1.5 --annotation "org.systemd.property.After=['timers.target']" "$BUSYBOX")
folder=$(cgroup "$c" cpu)
systemctl $manager is-active "${folder##*/}"
systemctl $manager show --property After "${folder##*/}" | grep -o timers.target
cpu_limit "$folder"
quiet engine update --cpus 1.25 "$c"
systemctl $manager daemon-reload
systemctl $manager show --property CPUQuotaPerSecUSec "${folder##*/}"
cpu_limit "$folder"
engine exec "$c" echo exec
remove "$c"
await prints inactive systemctl $manager is-active "${folder##*/}"
[[ -e $folder ]] || echo removed
