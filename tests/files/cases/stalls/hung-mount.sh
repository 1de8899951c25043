# A mount that hangs holds up only those who use it, with one vCPU and with two. A pause names it.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
slow_fs
mkdir other
for cpus in 0 0-1; do
    echo "cpus $cpus"
    c=$(start --cpuset-cpus $cpus --memory 256m -p 127.0.0.1::80 -v "$PWD/slow:/slow" -v "$PWD/other:/other" "$BUSYBOX" \
        httpd -f -p 80 -h /other)
    await listening "$c" 80
    engine exec "$c" cat /slow/plain

    kill -STOP "$SLOW_FS"
    engine exec "$c" cat /slow/plain >late &
    await engine exec "$c" sh -c 'grep -q "^State:.[DS]" "/proc/$(pidof cat || echo none)/status"'
    engine exec "$c" sh -ec 'echo /sl*; echo served | dd of=/other/page conv=fsync 2>/dev/null; touch /new'
    curl -f --no-progress-meter "http://127.0.0.1:$(port "$c" 80)/page"
    { engine pause "$c" || true; } 2>&1 | grep -o 'does not answer a request for /slow'
    inspect "$c" .State.Status
    engine exec "$c" cat /other/page

    kill -CONT "$SLOW_FS"
    wait $!
    cat late
    quiet engine pause "$c"
    quiet engine unpause "$c"
    quiet engine rm -f "$c"
done
