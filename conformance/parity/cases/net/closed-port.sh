# A closed port is refused, for TCP and UDP: the container's own, and a peer's.
n=$(network closed)
peer=$(idle --network "$n" "$BUSYBOX")
run -i --network "$n" "$DEV" python3 - "$(address "$peer")" <<'END'
import socket, sys
own = socket.gethostbyname(socket.gethostname())
for name, host in ("loopback", "127.0.0.1"), ("own address", own), ("peer", sys.argv[1]):
    for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM:
        try:
            client = socket.socket(type=kind)
            client.connect((host, 81))
            assert kind == socket.SOCK_DGRAM, "connected"
            client.send(b"anyone?")
            client.recv(1)
        except ConnectionRefusedError:
            print(name, kind.name, "refused")
END
