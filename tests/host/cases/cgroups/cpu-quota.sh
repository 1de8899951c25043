# A CPU quota holds a busy container back, update changes it, and the cgroup goes with the container.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
c=$(start --cpu-quota 40000 --cpu-period 50000 "$BUSYBOX" sh -c 'while :; do :; done')
folder=$(cgroup "$c" cpu)
cpu_limit "$folder"
quiet engine update --cpu-quota 2500 --cpu-period 50000 "$c"
cpu_limit "$folder"
throttled() { awk '$1 == "nr_throttled" { print $2 }' "$folder/cpu.stat"; }
await at_least $(($(throttled) + 10)) throttled
echo throttled
quiet engine update --cpu-quota 50000 --cpu-period 50000 "$c"
remove "$c"
[[ -e $folder ]] || echo removed
