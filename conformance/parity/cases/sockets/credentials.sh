# A socket in a volume keeps its owner and mode, and each end learns who the other is.
v=$(volume run)
run -v "$v:/app" "$BUSYBOX" chmod 777 /app
c=$(start --user 1000:2000 -v "$v:/app" "$DEV" python3 -uc '
import os, socket, struct
os.umask(0o007)
server = socket.create_server("/app/app.sock", family=socket.AF_UNIX)
print("ready")
while True:
    with server.accept()[0] as client:
        peer = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        client.sendall(b"%d:%d" % peer[1:])')
await logged "$c" ready
engine exec "$c" stat -c '%a %u:%g' /app/app.sock
call='
import socket, struct
try:
    client = socket.socket(socket.AF_UNIX)
    client.connect("/app/app.sock")
    peer = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    print("client", client.recv(99).decode(), "server %d:%d" % peer[1:])
except PermissionError:
    print("denied")'
other=$(idle -v "$v:/app" "$DEV")
for user in 1001:2000 1001:2001 0:0; do engine exec --user $user "$other" python3 -c "$call"; done
