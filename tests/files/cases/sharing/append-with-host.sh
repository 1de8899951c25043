# Appends of many sizes, from the host and a container at once, stay whole, and the container reads them so.
cat >append.py <<'END'
import os, sys, time
letter = sys.argv[1].encode()
log = os.open("log", os.O_RDWR | os.O_APPEND | os.O_CREAT)
open(b"ready-" + letter, "w").close()
while not (os.path.exists("ready-a") and os.path.exists("ready-b")):
    time.sleep(0.01)
for size in [10, 4000, 9000, 300000] * 25:
    os.writev(log, [b"%d " % size, letter * size, b"\n"])
    os.pread(log, 100, os.fstat(log).st_size - 100 if size > 10 else 0)
    time.sleep(0.005)
END
check='
lines = [line.split() for line in open("log", "rb")]
print(sum(text in (b"a" * int(size), b"b" * int(size)) for size, text in lines), "whole")'
c=$(idle -v "$PWD:/work" -w /work "$DEV")
python3 append.py a &
engine exec "$c" python3 append.py b
wait $!
python3 -c "$check"
engine exec "$c" python3 -c "$check"
