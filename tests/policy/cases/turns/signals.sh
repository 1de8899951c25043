# A turn ends at a request to a model however that is sent, and at nothing else. Mapped pages are in it, and git's index is none.
. "${0%/*}/../../turns.sh"
sandbox "$DEV" -v "$PWD/ca.pem:/ca.pem:ro"
cat >home/agent.py <<'END'
import http.client, mmap, os, ssl, subprocess

KEY = {"x-api-key": os.environ["API_KEY"]}

def post(connection, path):
    connection.request("POST", path, "x" * 100, KEY)
    connection.getresponse().read()

def write(name):
    open(name, "w").close()

intercepted = http.client.HTTPSConnection("api.example.com")
# With no secret for these hosts, the client sees their own certificates.
mocks = ssl.create_default_context(cafile="/ca.pem")
tunnelled, other = (http.client.HTTPSConnection(it, context=mocks) for it in ("api.anthropic.com", "www.example.org"))
subprocess.run("git init -q && git add .", shell=True, check=True)
post(intercepted, "/script/v1/messages")

write("a")
post(intercepted, "/echo")
post(other, "/script/v1/messages")
write("b")
post(intercepted, "/v1beta/models/m:streamGenerateContent?alt=sse")

for name in "tunnelled", "tunnelled-again":
    write(name)
    post(tunnelled, "/script/v1/messages")

upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Key": "a2V5"}
intercepted.request("GET", "/script/v1/responses", headers=upgrade | KEY)
while intercepted.sock.recv(4096)[-4:] != b"\r\n\r\n":
    pass
write("websocket")
intercepted.sock.sendall(b"\x81\xe4\0\0\0\0" + b"x" * 100)
intercepted.sock.recv(4096)

with open("src/main.c", "r+b") as file:
    pages = mmap.mmap(file.fileno(), 0)
    for digit in b"89":
        pages[0] = digit
        post(tunnelled, "/script/v1/messages")
subprocess.run("git add . && touch temporary && rm temporary", shell=True, check=True)
post(tunnelled, "/script/v1/messages")
END
engine exec "$TAG" python3 /home/agent/agent.py
turns
quiet agentvm undo
agent 'head -n 1 src/main.c'
