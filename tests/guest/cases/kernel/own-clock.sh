# A guest asks the host for the time now and then, so its clock comes right whatever made it wrong.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
watch_clock 'uname -r | grep -q agentvm' --cap-add SYS_TIME --name "$TAG"
engine exec "$TAG" date -s '2 days ago' >/dev/null
clock_is_within 1000 || echo wrong
SLOW=$((3 * SLOW)) await clock_is_within 100
echo right again
