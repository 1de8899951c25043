# Traffic passes through a WireGuard tunnel.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
script --privileged <<'END'
peer
umask 077
for end in a b; do wg genkey | tee $end | wg pubkey >$end.pub; done
ip link add tunnel type wireguard
ip -n peer link add tunnel type wireguard
wg set tunnel private-key a peer "$(<b.pub)" allowed-ips 198.51.100.2/32 endpoint 192.0.2.2:51820
ip netns exec peer wg set tunnel private-key b listen-port 51820 peer "$(<a.pub)" allowed-ips 198.51.100.1/32
ip address add 198.51.100.1/24 dev tunnel
ip -n peer address add 198.51.100.2/24 dev tunnel
ip link set tunnel up
ip -n peer link set tunnel up
busybox wget -qO- http://198.51.100.2/
echo "handshakes: $(wg show tunnel latest-handshakes | grep -cv '	0$')"
END
