# It is setup's drop-in that moves BuildKit off runc, and setup --undo moves it back. From there, the
# commands that the page on CI shows move it again.
# This restarts the daemon, so cases run one at a time.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
trap 'agentvm setup --default >&2; restart_docker' EXIT
printf '%s\n' "FROM $BUSYBOX" 'RUN uname -r >/built-on' >Dockerfile
show() {
    restart_docker
    build .
    docker run --rm "$TAG" sh -c 'echo "built on $(cat /built-on), running on $(uname -r)"' | kernels
}
drop_in=/etc/systemd/system/docker.service.d/agentvm.conf
mv $drop_in .
show
mv agentvm.conf $drop_in
show
agentvm setup --undo >&2
show

docker tag "$BUSYBOX" debian
type_in docs/ci.md '^agentvm setup --default' >&2 2>log
trap - EXIT
kernels <log | sed -En 's/^#[0-9]+ [0-9.]+ (GUEST|HOST)$/the page builds on \1/p'
quiet docker rmi debian
