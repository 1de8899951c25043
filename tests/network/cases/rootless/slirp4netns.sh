# Under rootless Podman with slirp4netns, a container connects out, and its published ports answer.
. "${0%/*}/../../lib.sh"
in_and_out slirp4netns:allow_host_loopback=true 10.0.2.2
