# Docker only: the setting is its daemon's.
# Under userns-remap a container is still Docker's, with its name.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
# The remapped daemon has a store of its own, into which the image is loaded.
engine save "$BUSYBOX" >image.tar
cp /etc/docker/daemon.json daemon.json
echo nobody:300000:65536 | tee -a /etc/subuid >>/etc/subgid
# Newer daemons choose this namespace by themselves.
sed -i 's/^{$/{ "userns-remap": "nobody:nobody", "containerd-namespace": "moby-300000.300000",/' /etc/docker/daemon.json
grep -q ^nobody: /etc/group || echo nobody:x:65533: >>/etc/group
trap 'engine rm --force "$TAG" "$TAG-copy" &>/dev/null; cp daemon.json /etc/docker/; restart-docker' EXIT
restart-docker
quiet engine load <image.tar
counter
agentvm ls "$TAG" | awk 'NR == 2 { print $3 }'
count
quiet agentvm fork "$TAG" "$TAG-copy"
count "$TAG-copy"
quiet agentvm suspend "$TAG"
said agentvm prune "$TAG"
quiet engine start "$TAG"
count
