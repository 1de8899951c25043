# A published UDP port gets datagrams whole, however large, and answers them.
c=$(start -p 127.0.0.1::53/udp "$DEV" python3 -uc '
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 53))
print("ready")
while True:
    data, client = server.recvfrom(65535)
    server.sendto(data.upper(), client)')
await logged "$c" ready
python3 - "$(port "$c" 53/udp)" <<'END'
import socket, sys
client = socket.socket(type=socket.SOCK_DGRAM)
for size in 1, 1400, 8000:
    client.sendto(b"a" * size, ("127.0.0.1", int(sys.argv[1])))
    print(size, client.recv(65535) == b"A" * size)
END
