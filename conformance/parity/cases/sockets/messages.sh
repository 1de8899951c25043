# Datagram and seqpacket sockets in a volume keep their messages whole and in order, and name the sender.
v=$(volume run)
c=$(start -v "$v:/app" "$DEV" python3 -uc '
import os, socket, struct
os.umask(0)
log, packets = (socket.socket(socket.AF_UNIX, it) for it in (socket.SOCK_DGRAM, socket.SOCK_SEQPACKET))
log.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
log.bind("/app/log")
packets.bind("/app/packets")
packets.listen()
print("ready")
messages = [log.recvmsg(200_000, 99) for _ in range(103)]
print("in order:", [it[0] for it in messages[:100]] == [b"%d" % it for it in range(100)])
print("lengths:", [len(it[0]) for it in messages[100:]])
print("from:", {struct.unpack("3i", it[1][0][2])[1:] for it in messages})
client = packets.accept()[0]
while message := client.recv(200_000):
    client.send(message * 2)')
await logged "$c" ready
run -i --user 1000:2000 -v "$v:/app" "$DEV" python3 - <<'END'
import errno, socket
for message in [b"%d" % it for it in range(100)] + [b"", bytes(100_000), b"x"]:
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(message, "/app/log")
print("as a stream:", errno.errorcode[socket.socket(socket.AF_UNIX).connect_ex("/app/packets")])
client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
client.connect("/app/packets")
for length in 1, 60_000, 3:
    client.send(bytes(length))
print("packets:", [len(client.recv(200_000)) for _ in range(3)])
END
quiet engine wait "$c"
engine logs "$c"
