# A copy that the engine would confine less is refused, and nothing of it is left.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
container run --name "$TAG-base" "$BUSYBOX" sh -c 'echo agent:x:5:5::/:/bin/sh >/etc/passwd'
quiet engine commit "$TAG-base" "localhost/$TAG"
BUSYBOX=localhost/$TAG counter --user agent --cap-drop all --tmpfs /tmp:mode=1777
# The engine looks up the copy's user in the rootfs that the guest has written.
engine exec --user 0 "$TAG" sh -c 'echo agent:x:0:5::/:/bin/sh >/etc/passwd'
everything() { engine ps --all --quiet; engine images --all --quiet; ls -R /var/lib/agentvm; }
everything >before
said agentvm fork "$TAG" "$TAG-copy"
everything | diff before -
engine exec --user 0 "$TAG" sh -c 'echo agent:x:5:5::/:/bin/sh >/etc/passwd'
count
