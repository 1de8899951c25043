# Podman only: Docker has no pods.
# A pod's containers share namespaces, and one with NET_ADMIN must be alone, even after it has ended.
. "${0%/*}/../../lib.sh"
pod() {
    engine --runtime "$RUNTIME" pod create --name "$TAG-$1" --infra-image "$BUSYBOX" --infra-command "/bin/sleep 86400" >/dev/null
    echo "$TAG-$1"
}
trap 'engine pod rm --force --time 0 "$TAG-plain" "$TAG-mesh" >/dev/null' EXIT
plain=$(pod plain) mesh=$(pod mesh)
quiet idle --pod "$plain" "$BUSYBOX"
attempt "second container" --pod "$plain"
attempt "sidecar" --pod "$plain" --cap-add NET_ADMIN

attempt "init container" --pod "$mesh" --cap-add NET_ADMIN
attempt "application after it" --pod "$mesh"
