# The tunnel drivers make no link until they are asked to, in the container's namespace or a new one.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
script --privileged <<'END'
ls /sys/class/net | xargs
unshare --net ip -brief link | cut -d ' ' -f 1
ip link add base type dummy
while read -r kind options; do
    ip link add link base name "my-$kind" type "$kind" $options && echo "$kind"
done <<<'ipip remote 192.0.2.2
sit remote 192.0.2.2
gre remote 192.0.2.2
geneve id 1 remote 192.0.2.2
ipvlan
vlan id 1
ifb' | xargs
END
