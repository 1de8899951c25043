# A container that is busy making files sees what the host has changed as soon as it is told of it,
# whether through its input or by a lock file that goes away.
cat >inside.py <<'END'
import os, sys

def wait_for_input():
    print("next", flush=True)
    sys.stdin.readline()

def wait_for_lock():
    open("lock", "x").close()
    print("next", flush=True)
    while True:
        try:
            return os.mkdir("lock"), os.rmdir("lock")
        except FileExistsError:
            open("busy", "w").close()

os.chdir("/work")
faults = set()
for wait in wait_for_input, wait_for_lock:
    for number in range(150):
        os.mkdir("made")
        os.mkdir("made/gone")
        open("made/mine", "x").close()
        wait()
        if not os.path.exists("made/theirs"):
            faults.add(f"{wait.__name__}: the host's file is missing")
        try:
            os.mkdir("made/gone")
        except FileExistsError:
            faults.add(f"{wait.__name__}: the removed folder is still there")
        os.chmod("made/mine", 0o644)
        print("check", flush=True)
        sys.stdin.readline()
        os.rename("made", f"done-{wait.__name__}-{number}")
print(*sorted(faults) or ["no faults inside"], sep="\n")
END
cat >outside.py <<'END'
import os, sys

for line in sys.stdin:
    if line == "next\n":
        open("made/theirs", "x").close()
        os.rmdir("made/gone")
        os.chmod("made/mine", 0o600)
        if os.path.exists("lock"):
            os.unlink("lock")
            continue
    elif line == "check\n":
        if os.stat("made/mine").st_mode & 0o777 != 0o644:
            print("a chmod was lost", file=sys.stderr)
    else:
        print(line, end="", file=sys.stderr)
        continue
    print(flush=True)
END
c=$(start -v "$PWD:/work" "$DEV" sleep 600)
mkfifo answers
# shellcheck disable=SC2094 # the two programs talk through the FIFO
engine exec -i "$c" python3 /work/inside.py <answers | { python3 outside.py >answers; } 2>&1
