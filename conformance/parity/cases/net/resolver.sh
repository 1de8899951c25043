# --add-host and --dns decide what a name means.
dns=$(start "$DEV" python3 -uc '
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 53))
print("ready")
while True:
    query, client = server.recvfrom(512)
    answer = bytes.fromhex("c00c 0001 0001 0000003c 0004") + socket.inet_aton("203.0.113.7")
    server.sendto(query[:2] + bytes.fromhex("8180 0001 0001 0000 0000") + query[12:] + answer, client)')
await logged "$dns" ready
run --dns "$(address "$dns")" --add-host cache.example:203.0.113.8 "$DEV" python3 -c '
import socket
for name in "db.example", "cache.example":
    print(name, socket.gethostbyname(name))'
