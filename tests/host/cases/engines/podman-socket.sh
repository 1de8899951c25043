# Podman only: its Docker socket ignores the runtime that a client asks for, so doctor fails until agentvm is the default.
# shellcheck source=tests/host/setup.sh
. "${0%/*}/../../setup.sh"
socket=/run/podman/podman.sock
serve() {
    mkdir -p ${socket%/*}
    podman system service --time=0 unix://$socket >&2 &
    service=$!
    await curl --fail --unix-socket $socket http://localhost/_ping
}
stop() {
    kill "$service"
    wait "$service" || true
    rm -f $socket
}
ask() { echo "a Docker client gets: $(DOCKER_HOST=unix://$socket ENGINE=docker kernel_of --runtime=agentvm)"; }

quiet agentvm setup
serve
ask
checks | grep -v '^ok'
mkdir project
(cd project && DOCKER_HOST=unix://$socket status agentvm launch shell --engine docker --dry-run 2>&1)

echo "-- as the default, before and after a restart of the service"
agentvm setup --default | grep -c 'restart of podman.service'
checks | grep -v '^ok'
stop
serve
ask
checks | tail -2
stop
