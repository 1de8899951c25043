# A guest takes on the rate of a host whose time daemon runs the clock 3% fast, or 3% slow.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
only_in_lab
watch_clock : --privileged --name "$TAG"
trap 'busybox adjtimex -q -t 10000' EXIT
for setting in kvm-clock:10300 tsc:9700; do
    engine exec "$TAG" sh -ec "$(use_clocksource "${setting%:*}")"
    busybox adjtimex -q -t "${setting#*:}"
    # The monitor looks every 30 s, and the guest then measures twice.
    sleep 45
    clock_is_within 100
    # That is 300 ms at the old rate.
    sleep 10
    clock_is_within 100 && echo "${setting%:*}: keeps up"
done
