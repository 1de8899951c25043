# Podman only: Docker does not pass NOTIFY_SOCKET on.
# With --sdnotify=container, the service manager hears from the container that it is ready.
python3 -uc '
import socket
manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
manager.bind("manager.sock")
while True:
    print(manager.recv(4096).decode())' >heard &
await test -S manager.sock
c=$(NOTIFY_SOCKET=$PWD/manager.sock start --sdnotify=container "$DEV" python3 -uc '
import os, socket, time
for message in b"READY=1", b"WATCHDOG=1":
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(message, os.environ["NOTIFY_SOCKET"])
time.sleep(86400)')
await grep -q WATCHDOG heard
grep -E '^(READY|WATCHDOG)' heard
inspect "$c" .State.Status
