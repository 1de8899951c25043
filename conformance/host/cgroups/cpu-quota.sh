# A CPU quota holds a busy container back, update changes it, and the cgroup goes with the container.
# shellcheck source=conformance/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../lib.sh"
c=$(idle --cpu-quota 40000 --cpu-period 50000 "$BUSYBOX")
folder=$(cgroup "$c" cpu)
cpu_limit "$folder"
throttled() { awk '$1 == "nr_throttled" { print $2 }' "$folder/cpu.stat"; }
quiet engine update --cpu-quota 20000 --cpu-period 50000 "$c"
cpu_limit "$folder"
quiet engine exec --detach "$c" sh -c 'while :; do :; done'
await at_least $(($(throttled) + 20)) throttled
echo throttled
quiet engine rm --force "$c"
[[ -e $folder ]] || echo removed
