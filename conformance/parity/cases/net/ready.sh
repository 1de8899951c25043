# A server that says "ready" can be connected to at once, and is refused at once after "closed".
c=$(container create -i "$DEV" python3 -uc '
import socket, sys
print(flush=True)
for port in sys.stdin:
    with socket.create_server(("", int(port))) as server:
        print("ready")
        server.accept()[0].close()
    print("closed")')
mkfifo orders said
engine start -ai "$c" <orders >said &
exec 4>orders 3<said
read -r <&3
python3 - "$(address "$c")" <<'END'
import collections, errno, socket, sys
said, orders, outcomes = open(3), open(4, "w"), collections.Counter()
for port in range(2000, 2200):
    print(port, file=orders, flush=True)
    for _ in "ready", "closed":
        word = said.readline().strip()
        with socket.socket() as client:
            client.settimeout(30)
            error = client.connect_ex((sys.argv[1], port))
        assert error in (0, errno.ECONNREFUSED), errno.errorcode[error]
        outcomes[word, error == 0] += 1
for (word, connected), count in outcomes.items():
    print(f"{word}: {'connected' if connected else 'refused'} {count} times")
END
