# A server's socket in a volume can be dialled from another container, even through a read-only mount.
v=$(volume run)
c=$(start -v "$v:/var/run/app" "$DEV" python3 -uc '
import socketserver
class Reverse(socketserver.StreamRequestHandler):
    def handle(self):
        data = self.rfile.read()
        self.wfile.write(data[::-1])
socketserver.UnixStreamServer.request_queue_size = 64
server = socketserver.ThreadingUnixStreamServer("/var/run/app/app.sock", Reverse)
print("ready")
server.serve_forever()')
await logged "$c" ready
run -i -v "$v:/app:ro" "$DEV" python3 - <<'END'
import concurrent.futures, os, socket
def call(size):
    data = os.urandom(size)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("/app/app.sock")
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read() == data[::-1]
with concurrent.futures.ThreadPoolExecutor(20) as pool:
    print(sum(pool.map(call, [0, 3_000_000] + [1000] * 38)), "answers")
END
