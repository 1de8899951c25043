# A container with NET_ADMIN cannot share a network, whichever starts first, since its firewall would fail open.
. "${0%/*}/../../lib.sh"
plain=$(idle "$BUSYBOX")
attempt "sidecar second" --network "container:$plain" --cap-add NET_ADMIN
attempt "plain beside plain" --network "container:$plain"
attempt "privileged beside a job" --network "container:$plain" --privileged

sidecar=$(idle --cap-add NET_ADMIN "$BUSYBOX")
attempt "sidecar first" --network "container:$sidecar"

# Under runc, the sidecar's rules are in the namespace that the broker uses.
attempt "sidecar under runc" --network "container:$(RUNTIME=runc idle --cap-add NET_ADMIN "$BUSYBOX")"
attempt "neighbour under runc" --network "container:$(RUNTIME=runc idle "$BUSYBOX")" --cap-add NET_ADMIN

on_host=$(idle --network host "$BUSYBOX")
attempt "host" --network host --cap-add NET_ADMIN
attempt "host, through a container" --network "container:$on_host" --cap-add NET_ADMIN
