# The engine's cp sees what a running process has written to a mapping, and has not synced.
c=$(start "$DEV" python3 -uc '
import mmap, os, time
fd = os.open("/file", os.O_RDWR | os.O_CREAT)
os.ftruncate(fd, 7)
shared = mmap.mmap(fd, 0)
shared[:] = b"mapped\n"
time.sleep(1)
print("ready")
time.sleep(86400)')
await logged "$c" ready
engine cp "$c:/file" copy
cat copy
