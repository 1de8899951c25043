# A container that is laid out as CRI-O does it is not Podman's, and is not taken for removed.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
bundle=run/overlay-containers/$TAG/userdata rootfs=$PWD/store/overlay/layer/merged
list=store/overlay-containers/volatile-containers.json
mkdir -p "$bundle" "${rootfs%/*}" "${list%/*}"
cp -a "$AGENTVM_TEST_IMAGES/busybox" "$rootfs"
printf '[{"id": "%s", "metadata": "{\\"pod-id\\": \\"pod\\"}"}]' "$TAG" >"$list"
agentvm spec --bundle "$bundle"
sed -i "s|\"rootfs\"|\"$rootfs\"|; s|\"terminal\": true|\"terminal\": false|; s|\"sh\"|\"sleep\", \"86400\"|" "$bundle/config.json"
trap 'agentvm delete --force "$TAG"' EXIT
agentvm run --detach --bundle "$bundle" "$TAG" >/dev/null
agentvm ls "$TAG" | awk 'NR == 2 { print $3 }'
agentvm snapshot "$TAG"
said agentvm suspend "$TAG"
agentvm delete --force "$TAG"
said agentvm prune "$TAG"
echo '[]' >"$list"
said agentvm prune "$TAG"
