# Podman inside runs a container on overlay storage, and reaches it over its own network.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
mkdir store
run --privileged "${TOOLS[@]}" -v "$PWD/store:/var/lib/containers" -v "$AGENTVM_TEST_IMAGES/busybox:/base:ro" \
    "$DEV" sh -ec '
    options="--storage-driver overlay --cgroup-manager cgroupfs --events-backend none --network-config-dir /tmp"
    podman() { command podman $options "$@"; }
    tar -C /base -c . | podman import --quiet - localhost/base >/dev/null
    podman info --format "{{.Store.GraphDriverName}} {{index .Store.GraphStatus \"Backing Filesystem\"}}"
    podman run --detach --cgroups disabled --ulimit host --publish 8080:80 localhost/base /bin/sh -c "
        echo from a container inside >/tmp/index.html; exec httpd -f -h /tmp" >/dev/null
    curl -fsS --retry 60 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080/'
