# netem on the container's own link acts on what it sends.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
script --cap-add NET_ADMIN --cap-add NET_RAW <<'END'
gateway=$(ip route show default | cut -d ' ' -f 3)
try() { busybox ping -c 1 -W "$1" "$gateway" >/dev/null && echo answered || echo lost; }
try $((5 * SLOW))
tc qdisc add dev eth0 root netem loss 100%
try 1
tc qdisc change dev eth0 root netem loss 0% delay 10ms
try $((5 * SLOW))
END
