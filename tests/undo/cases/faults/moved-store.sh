# Docker only: Podman refuses a store that has moved.
# After Docker's data-root has moved, nothing counts as removed until it is, and all of it still works.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
counter -v "$PWD/project:/workspace" -v "$(volume data):/data"
inside 'echo old >/file; echo same >/other; seq 3 >/data/grown; seq 2 >/data/removed; echo ours >/data/edited'
agentvm snapshot "$TAG"
inside 'echo new >/file; rm /other /workspace/README; ln -s file /link
    for file in /data/*; do echo more >>$file; done'
count
quiet agentvm suspend "$TAG"

# use_root FOLDER: restarts the daemon with that data-root.
use_root() { sed -i "s|\"data-root\": \".*\"|\"data-root\": \"$1\"|" /etc/docker/daemon.json && restart-docker; }
move_back() {
    use_root "$ENGINE_STORE.empty"
    rm -rf "$ENGINE_STORE" && mv "$ENGINE_STORE.moved" "$ENGINE_STORE"
    use_root "$ENGINE_STORE"
}
use_root "$ENGINE_STORE.empty"
# As a move to another disk does, this gives every file a new inode.
cp -a "$ENGINE_STORE" "$ENGINE_STORE.moved"
trap move_back EXIT
rm -r "$ENGINE_STORE"
prune() { said agentvm prune "$TAG" | sed "s|$ENGINE_STORE|STORE|"; }
DOCKER_HOST=unix://$PWD/absent.sock prune
prune
# Docker itself does not follow a volume that has moved.
sed -i "s|$ENGINE_STORE/|$ENGINE_STORE.moved/|g" "$ENGINE_STORE.moved/containers/"*/config.v2.json
echo theirs >"$ENGINE_STORE.moved/volumes/$TAG-data/_data/edited"
use_root "$ENGINE_STORE.moved"
prune
agentvm ls | grep -c "^$TAG .* suspended .* has snapshots"

quiet engine start "$TAG"
count
inside 'rm /data/removed'
# Only the file that someone did change is a conflict.
said agentvm rewind "$TAG" | grep -v ^agentvm:
quiet agentvm rewind --force "$TAG"
inside 'cat /file /other /workspace/README; echo $(cat /data/grown /data/removed); test ! -L /link'
count
quiet engine rm --force "$TAG"
prune
