# A container under Podman inside trusts the CA, and leaves no mount and no change behind.
. "${0%/*}/../../lib.sh"
. "${0%/*}/../../../files/lib.sh"
. "${0%/*}/../../nested-image.sh"
c=$(idle --privileged "${TOOLS[@]}" -v "$(volume inner):/var/lib/containers" -v "$PWD/inner:/inner:ro" "$DEV")
inside "$c" <<'END'
options="--storage-driver overlay --cgroup-manager cgroupfs --events-backend none --network-config-dir /tmp"
podman() { command podman $options "$@"; }
# Each FUSE file system has an entry here.
servers() { ls /sys/class/bdi | wc -l; }
tar -C /inner -c . | podman import --quiet - localhost/inner >/dev/null
before=$(servers)
podman run --name client --cgroups disabled --ulimit host localhost/inner /bin/curl -sS https://api.example.com/
echo "changed in the image: $(podman container diff client | grep -c /etc/ssl)"
until test "$(servers)" = "$before"; do sleep 1; done
END
