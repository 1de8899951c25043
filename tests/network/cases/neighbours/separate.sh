# With separate_network_stacks, a container with NET_ADMIN may share a network.
. "${0%/*}/../../lib.sh"
configure 'separate_network_stacks = true'
plain=$(idle "$BUSYBOX")
attempt "sidecar" --network "container:$plain" --cap-add NET_ADMIN
