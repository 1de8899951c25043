# The broker has an empty root, and no capability that the container lacks.
. "${0%/*}/../../lib.sh"
describe() {
    local pid
    pid=$(broker "$1")
    echo "root: $(find "/proc/$pid/root/" -mindepth 1 -exec stat -c %F {} +)"
    grep -E '^(CapPrm|CapBnd|NoNewPrivs|Seccomp):' "/proc/$pid/status" | xargs
}
python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("host.sock")'
describe "$(idle --cap-drop ALL "$BUSYBOX")"
describe "$(idle --privileged -v "$PWD/host.sock:/host.sock" "$BUSYBOX")"
