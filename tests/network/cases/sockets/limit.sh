# Past the limit, a container's further calls are refused. Its connections go on, and it recovers.
. "${0%/*}/../../lib.sh"
python3 -c '
import resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
server = socket.create_server("host.sock", family=socket.AF_UNIX, backlog=4096)
open("ready", "w")
clients = []
while True:
    clients.append(server.accept()[0])
    clients[-1].sendall(b"x")' &
await test -e ready
run -i --ulimit nofile=4096 -v "$PWD/host.sock:/host.sock" "$DEV" python3 - <<'END'
import socket, time
def dial():
    client = socket.socket(socket.AF_UNIX)
    return None if client.connect_ex("/host.sock") else client
clients = list(iter(dial, None))
print(len(clients), "connections,", sum(it.recv(1) == b"x" for it in clients), "answers")
clients.clear()
while not (client := dial()):
    time.sleep(0.1)
print("then", client.recv(1))
END
