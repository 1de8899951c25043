# On an IPv6 network, containers reach each other by TCP, UDP and ping, and see who is calling.
n=$(network six --ipv6 --subnet 2001:db8:5::/64)
server=$(start --network "$n" --ip6 2001:db8:5::10 "$DEV" python3 -uc '
import socket
tcp = socket.create_server(("::", 80), family=socket.AF_INET6)
udp = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
udp.bind(("::", 80))
print("ready")
connection, caller = tcp.accept()
connection.sendall(caller[0].encode())
data, caller = udp.recvfrom(65535)
udp.sendto(data + caller[0].encode(), caller)
tcp.accept()')
await logged "$server" ready
client=$(idle --network "$n" --ip6 2001:db8:5::20 --cap-add NET_RAW "$BUSYBOX")
await engine exec "$client" ping -c 1 -W 1 2001:db8:5::10
echo "ping works"
run -i --network "container:$client" "$DEV" python3 - <<'END'
import socket
server = "2001:db8:5::10", 80
print("TCP from", socket.create_connection(server).recv(100).decode())
udp = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
udp.sendto(bytes(4000), server)
print("UDP from", udp.recv(65535)[4000:].decode())
END
