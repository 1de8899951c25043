# The host and a container take turns to write one mapping, under each kind of lock, and lose no update.
cat >count.py <<'END'
import fcntl, mmap, os, sys, time
kind, side = sys.argv[1:]
data = os.open(kind, os.O_RDWR)
shared = mmap.mmap(data, 0)
guard = os.open("lock", os.O_RDWR) if kind == "other-file" else data
lock = fcntl.lockf if kind == "records" else fcntl.flock
done = 0
while done < 40:
    lock(guard, fcntl.LOCK_EX)
    if shared[0] % 2 == int(side):
        shared[0] += 1
        shared[9000] += 2
        done += 1
    lock(guard, fcntl.LOCK_UN)
    time.sleep(0.005)
END
touch lock
c=$(idle -v "$PWD:/work" -w /work "$DEV")
for kind in flock records other-file; do
    truncate -s 12K "$kind"
    timeout $((30 * SLOW)) python3 count.py "$kind" 0 &
    engine exec "$c" timeout $((30 * SLOW)) python3 count.py "$kind" 1
    wait $!
    echo "$kind" "$({ od -An -tu1 -N1 "$kind" && od -An -tu1 -j9000 -N1 "$kind"; } | xargs)"
done
