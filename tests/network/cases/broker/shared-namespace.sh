# A namespace that is not the container's own stays as it was, whatever the container does to its copy.
owner=$(RUNTIME=runc idle "$BUSYBOX")
namespace=/proc/$(inspect "$owner" .State.Pid)/ns/net
describe() {
    nsenter --net="$namespace" sh -ec '
        ip -details link; ip -4 address; ip -4 route show table all; ip rule; tc qdisc; iptables -S; iptables -t nat -S
        ss --numeric --no-header --listening --tcp --udp; sysctl --all --pattern "^net\.(ipv4|ipv6|core)\."'
}
describe >before
c=$(start --network "container:$owner" --privileged "$BUSYBOX" sh -ec '
    httpd; ip address add 203.0.113.9/24 dev eth0; ip link set eth0 mtu 1400; ip link add type veth
    sysctl -w net.ipv4.ip_default_ttl=9; exec sleep 86400')
await logged "$c" ttl
echo "while it runs: $(describe | diff before - | awk '/^[<>]/ { print $1, $2, $3, $6 }')"
quiet engine rm --force "$c"
describe | diff before - && echo "afterwards: no change"
