# What a container writes just before it exits arrives: by TCP, by UDP and on a mounted socket.
python3 -uc '
import socket
tcp, unix = socket.create_server(("127.0.0.1", 0)), socket.create_server("host.sock", family=socket.AF_UNIX)
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", 0))
print(tcp.getsockname()[1], udp.getsockname()[1], file=open("ports", "w"), flush=True)
for server in unix, tcp:
    print(len(server.accept()[0].makefile("rb").read()))
print(udp.recv(100).decode())' &
await test -s ports
read -r tcp udp <ports
run --network host -v "$PWD/host.sock:/host.sock" "$DEV" python3 -c '
import os, socket, sys
with socket.socket(socket.AF_UNIX) as unix:
    unix.connect("/host.sock")
    unix.sendall(bytes(2_000_000))
socket.create_connection(("127.0.0.1", sys.argv[1])).sendall(bytes(3_000_000))
socket.socket(type=socket.SOCK_DGRAM).sendto(b"goodbye", ("127.0.0.1", int(sys.argv[2])))
os._exit(0)' "$tcp" "$udp"
wait $!
