# A mounted socket admits the users that its owner and mode name, and many of them at once.
python3 -c '
import os, socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.readline())
socketserver.UnixStreamServer.request_queue_size = 64
server = socketserver.ThreadingUnixStreamServer("agent.sock", Echo)
os.chmod("agent.sock", 0o600)
os.chown("agent.sock", 1000, 1000)
open("ready", "w")
server.serve_forever()' &
await test -e ready
call='
import socket
try:
    clients = [socket.socket(socket.AF_UNIX) for _ in range(20)]
    for client in clients:
        client.connect("/agent.sock")
    print(sum(client.send(b"x\n") == len(client.recv(9)) for client in clients), "answers")
except PermissionError:
    print("denied")'
for user in 1000 1001; do
    run --user $user --cap-drop ALL -v "$PWD/agent.sock:/agent.sock" "$DEV" python3 -c "$call"
done
