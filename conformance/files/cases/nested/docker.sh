# A daemon inside builds an image on overlay2 and publishes a port. Its store lasts, and shrinks.
# shellcheck source=conformance/files/lib.sh
. "$FILES_LIB"
mkdir store context
printf '%s\n' 'FROM localhost/base' 'RUN mkdir /www && echo built inside >/www/index.html' \
    'RUN dd if=/dev/zero of=/ballast bs=1M count=100' >context/Dockerfile
serve() {
    c=$(start --privileged "${TOOLS[@]}" -v "$PWD/store:/var/lib/docker" -v "$PWD/context:/context" \
        -v "$AGENTVM_TEST_IMAGES/busybox:/base:ro" -p 127.0.0.1::8080 "$DEV" sh -ec '
        # As the dind image does: a cgroup with processes cannot give controllers to its children.
        if cd /sys/fs/cgroup && test -e cgroup.controllers; then
            mkdir init; echo $$ >init/cgroup.procs; sed "s/[a-z]*/+&/g" cgroup.controllers >cgroup.subtree_control
        fi
        # dockerd gives a containerd of its own 15 s to start, which an emulated CPU can miss.
        containerd --root /var/lib/docker/containerd &
        until test -S /run/containerd/containerd.sock; do sleep 1; done
        exec dockerd --containerd /run/containerd/containerd.sock')
    await is_up_or_gone
    logged "$c" 'API listen on'
}
is_up_or_gone() { logged "$c" 'API listen on' || prints false inspect "$c" .State.Running; }
inner() { engine exec "$c" docker "$@"; }
megabytes() { du -sm store | cut -f1; }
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
