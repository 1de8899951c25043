# A mounted socket fails as it would on the host: when its server has gone, and when its backlog is full.
python3 -c '
import os, socket, time
socket.socket(socket.AF_UNIX).bind("dead.sock")
server = socket.create_server("busy.sock", family=socket.AF_UNIX, backlog=0)
open("ready", "w")
while not os.path.exists("full"):
    time.sleep(0.1)
time.sleep(0.5)
clients = [server.accept()[0] for _ in range(2)]
clients[1].sendall(b"served")' &
await test -e ready
run -i -v "$PWD/dead.sock:/dead.sock" -v "$PWD/busy.sock:/busy.sock" -v "$PWD:/work" "$DEV" python3 - <<'END'
import errno, socket
def dial(path, blocking=True):
    client = socket.socket(socket.AF_UNIX)
    client.setblocking(blocking)
    print(errno.errorcode.get(client.connect_ex(path), "connected"))
    return client
dial("/dead.sock")
first = dial("/busy.sock")
dial("/busy.sock", blocking=False)
open("/work/full", "w")
print(dial("/busy.sock").recv(99).decode())
END
