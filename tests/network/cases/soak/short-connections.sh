# After 100,000 short connections, the broker's memory and descriptors are back where they began.
. "${0%/*}/../../lib.sh"
load=$("${0%/*}/../../build-load")
c=$(start -v "$load:/load:ro" "$BUSYBOX" /load serve 0.0.0.0:5000)
gateway=$(inspect "$c" 'range .NetworkSettings.Networks}}{{.Gateway}}{{end')
"$load" serve "$gateway:5000" >ready &
await test -s ready
await logged "$c" ready
pid=$(broker "$c")
descriptors=$(descriptors "$pid") memory=$(memory "$pid")

"$load" "$(address "$c"):5000" count 50000 >&2
engine exec "$c" /load "$gateway:5000" count 50000 >&2
await at_most "$descriptors" descriptors "$pid" && echo "descriptors are back"
# Pages of code, stack and tables that were first touched by traffic.
await at_most $((memory + 128)) memory "$pid" && echo "memory is back"
echo "KiB before: $memory; after: $(memory "$pid")" >&2
