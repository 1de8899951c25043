# Each command that examines the mounts names one that hangs, and leaves the container running.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
slow_fs
mkdir other
quiet idle --name "$TAG" --memory 256m -v "$PWD/slow:/slow" -v "$PWD/other:/other" "$BUSYBOX"
engine exec "$TAG" cat /slow/plain
agentvm snapshot "$TAG" first
fails() { echo "$1: $(status agentvm "$@" 2>&1 | sed "s|$PWD|PWD|" | grep -Eo 'not answer a request for [^;]*|^status.*' | xargs)"; }

kill -STOP "$SLOW_FS"
fails snapshot "$TAG"
fails rewind "$TAG"
fails rewind --files-only "$TAG"
fails diff "$TAG" --from first
fails fork "$TAG" "$TAG-copy"
engine exec "$TAG" sh -c 'echo served >/other/page; cat /other/page'

kill -CONT "$SLOW_FS"
quiet agentvm rewind "$TAG"
engine exec "$TAG" sh -c 'cat /slow/plain; ls /other'

echo one read hangs, in a mount that answers otherwise
engine exec "$TAG" cat /slow/together-0 >late &
await engine exec "$TAG" sh -c 'grep -q "^State:.[DS]" "/proc/$(pidof cat || echo none)/status"'
fails snapshot "$TAG"
fails rewind "$TAG"
reader=$!
printf 'slow/together-%s\n' 1 2 3 4 5 6 7 | quiet xargs --max-procs 7 --max-args 1 cat
wait $reader
cat late

quiet engine rm --force "$TAG"
kill -STOP "$SLOW_FS"
fails rewind --files-only "$TAG"
