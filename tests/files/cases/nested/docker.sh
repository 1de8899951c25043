# A daemon inside builds an image on overlay2 and publishes a port. Its store lasts, and shrinks.
# Docker only: it is started by the command that the page on files shows.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
quiet engine volume create --label "parity=$TAG" inner
store=$(engine volume inspect --format '{{.Mountpoint}}' inner)
mkdir context
printf '%s\n' 'FROM localhost/base' 'RUN mkdir /www && echo built inside >/www/index.html' \
    'RUN dd if=/dev/zero of=/ballast bs=1M count=100' >context/Dockerfile
# shellcheck disable=SC2034 # for type_in
IMAGE=(--detach --runtime "$RUNTIME" --pull never --label "parity=$TAG"
    -v "$PWD/context:/context" -p 127.0.0.1::8080 "${DIND[@]}")
serve() {
    c=$(type_in docs/files.md 'IMAGE dockerd')
    await is_up_or_gone
    logged "$c" 'API listen on'
}
is_up_or_gone() { logged "$c" 'API listen on' || prints false inspect "$c" .State.Running; }
inner() { engine exec "$c" docker "$@"; }
megabytes() { du -sm "$store" | cut -f1; }
has_shrunk() { engine exec "$c" sync && (($(megabytes) < full - 80)); }
trap 'engine logs "$c" >&2' EXIT
serve
inner info --format '{{.Driver}}'
quiet engine exec "$c" sh -c 'tar -C /base -c . | docker import - localhost/base'
quiet inner build --tag web /context
quiet inner run --detach --name web --publish 8080:80 web /bin/httpd -f -h /www
url=http://127.0.0.1:$(port "$c" 8080)/
await curl -fsS --max-time 10 "$url"
curl -fsS "$url"
engine exec "$c" sync
full=$(megabytes)
quiet inner rm --force web
quiet inner rmi web
await has_shrunk && echo the space is back
quiet engine kill "$c"
quiet engine wait "$c"
serve
inner images --format '{{.Repository}}'
