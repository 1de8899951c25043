# A guest that opens connections without end is refused, and those that it has go on working.
python3 - <<'END' &
import socket, threading
server = socket.create_server(("127.0.0.1", 5001), backlog=1024)
open("ready", "w")
first = server.accept()[0]
threading.Thread(target=lambda: first.send(first.recv(100).upper())).start()
held = list(iter(server.accept, None))
END
cat >client.py <<'END'
import socket
held = []
try:
    while True:
        client = socket.socket()
        client.connect(("127.0.0.1", 5001))
        held.append(client)
except ConnectionRefusedError:
    print("refused after", len(held))
held[0].send(b"the first still works")
print(held[0].recv(100).decode())
END
runc spec
python3 - <<'END'
import json, os
config = json.load(open("config.json"))
config["root"]["path"] = os.environ["AGENTVM_TEST_IMAGES"] + "/dev"
config["process"] |= {"terminal": False, "args": ["python3", "-c", open("client.py").read()]}
config["linux"]["namespaces"].remove({"type": "network"})
json.dump(config, open("config.json", "w"))
END
await test -e ready
# The broker's limits shrink to fit.
prlimit --nofile=1024 "$RUNTIME" run "$TAG"
