# What a VPN client needs: a TUN device, and policy routing that leads marked packets into it.
run -i --cap-add NET_ADMIN --device /dev/net/tun "$DEV" python3 - <<'END'
import fcntl, os, socket, struct
tun = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tun, 0x400454CA, struct.pack("16sH22x", b"vpn0", 0x1001))
assert 0 == os.system("""set -e; ip address add 203.0.113.1/32 dev vpn0; ip link set vpn0 up
    ip route add default dev vpn0 table 100; ip rule add fwmark 7 table 100""")
client = socket.socket(type=socket.SOCK_DGRAM)
client.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 7)
client.sendto(b"through the tunnel", ("198.51.100.1", 9))
print(next(packet for packet in iter(lambda: os.read(tun, 2000), b"") if packet[0] == 0x45)[28:].decode())
END
