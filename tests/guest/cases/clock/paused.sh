# A guest that was paused during a step has the new time when it goes on.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
only_in_lab
watch_clock : --name "$TAG"
engine pause "$TAG" >/dev/null
date -s '+2 days' >/dev/null
trap 'date -s "-2 days" >/dev/null' EXIT
engine unpause "$TAG" >/dev/null
clock_is_within 1000 && echo followed
