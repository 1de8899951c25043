# IPVS takes a connection to a virtual address to a real server.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
script --privileged <<'END'
peer
ip address add 198.51.100.1/32 dev lo
ip -n peer route add default via 192.0.2.1
ipvsadm --add-service --tcp-service 198.51.100.1:8080 --scheduler rr
ipvsadm --add-server --tcp-service 198.51.100.1:8080 --real-server 192.0.2.2:80 --masquerading
busybox wget -qO- http://198.51.100.1:8080/
echo "connections: $(ipvsadm --list --connection --numeric | grep -c 192.0.2.2:80)"
END
