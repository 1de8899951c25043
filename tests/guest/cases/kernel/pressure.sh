# The averages of pressure are kept up while only one vCPU is busy, though their timer wakes none.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
script <<'END'
last=$(($(nproc) - 1))
for _ in 1 2; do taskset -c $last bash -c 'while :; do :; done' & done
# Each read would bring the averages up to date, so there is only one.
taskset -c $last sleep 16
read -r _ average _ </sys/fs/cgroup/cpu.pressure
average=${average#*=}
((${average%.*} > 50)) && echo over half || echo "only $average"
END
