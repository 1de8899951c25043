# Docker only: setup --default leaves a daemon that can start, and doctor fails while BuildKit uses runc.
# shellcheck source=tests/host/setup.sh
. "${0%/*}/../../setup.sh"
unit=/etc/systemd/system/docker.service.d/site.conf
printf '[Service]\nExecStart=\nExecStart=/usr/sbin/dockerd --default-runtime runc\n' | install -D -m 644 /dev/stdin $unit
cp /etc/docker/daemon.json original
status quiet agentvm setup --default 2>&1
cmp original /etc/docker/daemon.json
rm $unit

quiet agentvm setup --default
checks | cut -d: -f1
restart-docker
checks >said
if (($(engine version --format '{{.Server.Version}}' | cut -d. -f1) < 25)); then
    grep -q '^FAIL .* BuildKit: .* upgrade to Docker 25' said
    DOCKER_BUILDKIT=0 checks | tail -1
else
    grep -qx 'ok .* BuildKit: it ran on Linux GUEST' said
    tail -1 said
fi
echo "left: $(engine ps --all --quiet && engine images --quiet --filter 'reference=localhost/agentvm-*')"
