# Podman only: each RUN step of `podman build` gets a VM, and keeps its files, its user and its status.
# shellcheck source=tests/host/setup.sh
. "${0%/*}/../../setup.sh"
cat >Containerfile <<END
FROM $BUSYBOX
RUN uname -r >/first && rm /bin/vi
USER user
RUN --mount=type=bind,target=/context { uname -r; id -un; ls /context; } >/tmp/second
END
build() { engine --runtime="$RUNTIME" build --no-cache --label "parity=$TAG" --tag "$TAG" . >&2; }
build
run "$TAG" sh -c 'cat /first /tmp/second; test -e /bin/vi || echo deleted' | kernels
printf '%s\n' "FROM $BUSYBOX" 'RUN exit 7' >Containerfile
status build
agentvm ls --json
