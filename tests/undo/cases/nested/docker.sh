# A daemon inside, its store and its containers go back with the rest.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
mkdir store
quiet start --name "$TAG" --privileged -v "$PWD/store:/var/lib/docker" "${DIND[@]}" dockerd
inner() { engine exec "$TAG" docker "$@"; }
await logged "$TAG" 'API listen on'
quiet engine exec "$TAG" sh -c 'tar -C /base -c . | docker import - localhost/base'
quiet inner run --detach --name web localhost/base sh -c 'echo precious >/file; exec sleep 86400'
await inner exec web test -e /file
agentvm snapshot "$TAG"

quiet inner rm --force web
quiet inner rmi localhost/base
engine exec "$TAG" sync
quiet agentvm rewind "$TAG"
engine exec "$TAG" sh -c 'sync; echo 3 >/proc/sys/vm/drop_caches'
inner exec web cat /file
inner run --rm localhost/base echo the image is back
