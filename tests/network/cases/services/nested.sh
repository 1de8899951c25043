# What nested containers need: a bridge, veth pairs, and NAT both ways, by nftables or iptables.
seq 1000000 >data
outside=$(start -v "$PWD:/www:ro" "$BUSYBOX" httpd -f -h /www)
await listening "$outside" 80
for tool in nft iptables-nft iptables-legacy; do
    c=$(idle --privileged "$SERVICES")
    engine exec -i "$c" sh -es "$tool" "$(address "$outside")" <<'END'
ip netns add inner
ip link add bridge0 up type bridge
ip link add outer master bridge0 up type veth peer name eth0 netns inner
ip address add 203.0.113.1/24 dev bridge0
ip -n inner address add 203.0.113.2/24 dev eth0
ip -n inner link set eth0 up
ip -n inner route add default via 203.0.113.1
echo 1 >/proc/sys/net/ipv4/ip_forward
if [ "$1" = nft ]; then
    nft 'table ip nat {
        chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }
        chain in { type nat hook prerouting priority dstnat; tcp dport 8000 dnat to 203.0.113.2:80; }
    }'
else
    $1 -t nat -A POSTROUTING -o eth0 -j MASQUERADE
    $1 -t nat -A PREROUTING -p tcp --dport 8000 -j DNAT --to 203.0.113.2:80
fi
ip netns exec inner busybox wget -qO /tmp/data "http://$2/data"
# As an engine does, hold the port that is published.
busybox httpd -p 8000 -h /dev
ip netns exec inner busybox httpd -h /tmp
END
    curl -fsS "http://$(address "$c"):8000/data" | cmp - data && echo "$tool: in and out"
done
