# A privileged container's firewall does not reach its neighbours, so it is warned of and later ones are refused.
. "${0%/*}/../../lib.sh"
warnings() { engine logs "$1" 2>&1 | grep -c 'has set a firewall rule' || true; }

sidecar=$(idle --privileged "$SERVICES")
engine exec "$sidecar" sh -ec '
    iptables-nft -t nat -N DOCKER
    iptables-nft -t nat -A OUTPUT -m addrtype --dst-type LOCAL -j DOCKER
    iptables-nft -t nat -A POSTROUTING -j MASQUERADE
    iptables-nft -P FORWARD DROP
    iptables-nft -A INPUT -p udp --dport 53 -j ACCEPT'
attempt "after an engine's rules" --network "container:$sidecar"
echo "warnings: $(warnings "$sidecar")"
engine exec "$sidecar" sh -ec 'iptables-nft -P OUTPUT DROP; iptables-nft -A OUTPUT -j REJECT'
await prints 1 warnings "$sidecar"
attempt "after a kill switch" --network "container:$sidecar"
echo "warnings: $(warnings "$sidecar")"

redirect='table ip mesh { chain out { type nat hook output priority -100; tcp dport 80 redirect to 15001; }; }'
plain=$(idle "$BUSYBOX")
for network in "container:$plain" none; do
    run --privileged --network "$network" "$SERVICES" nft "$redirect" 2>errors
    echo "a redirect, then exit, with ${network%:*}: $(grep -c 'has set a firewall rule' errors)"
done
