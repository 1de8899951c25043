# An allow-list in an IP set works with both kinds of iptables, and nftables can balance and log.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
script --privileged <<'END'
peer
fetch() { busybox wget -qO- "http://$1/" 2>&1 | grep -Eo 'refused|hello'; }
ipset create allowed hash:net
for iptables in iptables-{nft,legacy}; do
    $iptables -A OUTPUT -o near -m set --match-set allowed dst -m statistic --mode nth --every 1 --packet 0 -j ACCEPT
    $iptables -A OUTPUT -o near -m limit --limit 1/s -j LOG
    $iptables -A OUTPUT -o near -p tcp -j REJECT --reject-with tcp-reset
    before=$(fetch 192.0.2.2)
    ipset add allowed 192.0.2.0/24
    echo "$iptables: $before, then $(fetch 192.0.2.2)"
    ipset flush allowed
    $iptables -F
done
nft 'add table ip t; add chain ip t c { type nat hook output priority 0; }
    add rule ip t c ip daddr 192.0.2.9 log quota until 1 mbytes dnat to numgen inc mod 1 map { 0 : 192.0.2.2 }'
echo "nft: $(fetch 192.0.2.9)"
END
