# shellcheck shell=bash
# What these cases share, besides the helpers of the parity cases.

# script OPTION...: runs the script on standard input in the image with the tools.
script() { run "$@" localhost/guest-tools bash -euc "$(declare -f peer await)
SLOW=$SLOW
$(cat)"; }

# peer: in a container, makes the namespace `peer` at 192.0.2.2, and serves "hello" on its port 80.
# The container is 192.0.2.1, on the link `near`.
peer() {
    ip netns add peer
    ip link add near type veth peer name far netns peer
    ip address add 192.0.2.1/24 dev near
    ip -n peer address add 192.0.2.2/24 dev far
    ip link set near up
    ip -n peer link set far up
    echo hello >/tmp/index.html
    ip netns exec peer busybox httpd -h /tmp
}

# only_in_lab: ends a case that would otherwise change a real machine.
only_in_lab() {
    [[ ${AGENTVM_LAB-} ]] || { echo "this case changes its host; run it with --lab" >&2 && exit 1; }
}

# watch_clock [COMMAND [OPTION...]]: starts a container that runs COMMAND and then idles until it is
# asked for the time.
watch_clock() {
    coproc CLOCK { container run -i "${@:2}" "$DEV" bash -ec "${1:-:}"'; while read -r; do echo "${EPOCHREALTIME/./}"; done'; }
    clock_is_within 1000
}

# clock_is_within MILLISECONDS: the container's clock is no further than that from the host's.
clock_is_within() {
    local before=${EPOCHREALTIME/./} guest
    echo >&"${CLOCK[1]}"
    read -r guest <&"${CLOCK[0]}"
    set -- "$1" $(((before - guest) / 1000)) $(((guest - ${EPOCHREALTIME/./}) / 1000))
    echo "the guest is between $((-$2)) and $3 ms ahead" >&2
    (($2 <= $1 && $3 <= $1))
}

# use_clocksource NAME: prints the command with which a privileged container does that.
use_clocksource() {
    local file=/sys/devices/system/clocksource/clocksource0/current_clocksource
    echo "echo $1 >$file; grep -qx $1 $file"
}

# register_arm64: in the lab, registers QEMU as Debian's package does, and imports the image $TAG.
register_arm64() {
    only_in_lab
    [[ -e $BINFMT/register ]] || mount -t binfmt_misc binfmt_misc $BINFMT
    trap 'echo -1 >$BINFMT/status' EXIT
    sed -n "s|:/usr/libexec/[^:]*:|:$ARM64/qemu-aarch64-static:|p" "$ARM64/qemu-aarch64.conf" >$BINFMT/register
    if [[ $KIND == docker ]]; then set -- --platform linux/arm64; else set -- --arch arm64; fi
    engine import "$@" --change "LABEL parity=$TAG" --change 'ENV PATH=/bin' "$ARM64/image.tar" "localhost/$TAG" >&2
}
BINFMT=/proc/sys/fs/binfmt_misc
