# A wait for the host's lock can be interrupted, and ends with the lock. Holders and deadlocks are known.
c=$(idle -v "$PWD:/work" -w /work "$DEV")
exec 3>lock
flock 3
status engine exec "$c" timeout 1 flock lock true
engine exec "$c" sh -c 'touch waiting; flock lock echo got it' 3>&- &
await test -e waiting
exec 3>&-
wait
engine exec -i "$c" python3 - <<'END'
import errno, fcntl, os, struct
file = open("records", "w")
fcntl.lockf(file, fcntl.LOCK_EX, 1, 0)
def lock_or_report(byte):
    try:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, byte)
    except OSError as error:
        print("EDEADLK" if error.errno == errno.EDEADLK else error, flush=True)
ready, signal = os.pipe()
if os.fork() == 0:
    found = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 1, 0))
    if struct.unpack("hhqqi4x", found)[4] == os.getppid():
        print("the holder is named", flush=True)
    fcntl.lockf(file, fcntl.LOCK_EX, 1, 1)
    os.write(signal, b".")
    lock_or_report(0)
    os._exit(0)
os.read(ready, 1)
lock_or_report(1)
file.close()
os.wait()
END
