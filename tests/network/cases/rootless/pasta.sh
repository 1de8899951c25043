# Under rootless Podman with pasta, a container connects out, and its published ports answer.
. "${0%/*}/../../lib.sh"
in_and_out pasta:--map-host-loopback,192.0.2.9 192.0.2.9
