# Clients that come and go in every way leave nothing in the relay, and half-closed ones cost it no CPU.
c=$(start -v "$PWD:/app" "$DEV" python3 -uc '
import socketserver, time
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        try:
            while data := self.request.recv(1 << 16):
                if data == b"stay":
                    time.sleep(86400)
                self.request.sendall(data)
        except OSError:
            pass
server = socketserver.ThreadingUnixStreamServer("/app/app.sock", Echo)
print("ready")
server.serve_forever()')
await logged "$c" ready
relay=$(pgrep --exact --parent "$(inspect "$c" .State.Pid)" agentvm-sockets)
python3 - "$relay" <<'END'
import os, socket, sys, threading, time
def dial():
    client = socket.socket(socket.AF_UNIX)
    client.connect("app.sock")
    return client
def echoes(client):
    client.sendall(b"x")
    return client.recv(1) == b"x"
def descriptors():
    return len(os.listdir(f"/proc/{sys.argv[1]}/fd"))
def ticks():
    return sum(map(int, open(f"/proc/{sys.argv[1]}/stat").read().split()[13:15]))

first = dial()
echoes(first)
time.sleep(1)
before = descriptors()
for _ in range(50):
    dial().close()
    dial().sendall(b"never read")
print(sum(echoes(dial()) for _ in range(100)), "answers")

data, both_ways = os.urandom(8 << 20), dial()
threading.Thread(target=lambda: (both_ways.sendall(data), both_ways.shutdown(socket.SHUT_WR))).start()
print("both ways at once:", both_ways.makefile("rb").read() == data)

staying = dial()
staying.sendall(b"stay")
staying.shutdown(socket.SHUT_WR)
while True:
    start = ticks()
    time.sleep(1)
    if ticks() == start:
        break
print("idle")
staying.close()
while descriptors() > before:
    time.sleep(0.1)
print("nothing is left:", echoes(first))
END
