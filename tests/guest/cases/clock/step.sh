# An idle guest is within a second of the host two seconds after a step, on either clock source.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
only_in_lab
watch_clock : --privileged --name "$TAG"
for source in kvm-clock tsc; do
    engine exec "$TAG" sh -ec "$(use_clocksource $source)"
    for step in '+2 days' '-2 days'; do
        date -s "$step" >/dev/null
        sleep 2
        clock_is_within 1000 && echo "$source: followed $step"
    done
done
