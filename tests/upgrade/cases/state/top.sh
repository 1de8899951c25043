# `top` refuses a guest that the release started or saved, and does it no harm.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
top() { status agentvm top "$TAG" 2>&1 | sed "s/$TAG/NAME/"; }
quiet container run --detach --name "$TAG" --memory 256m "$BUSYBOX" sleep 86400
upgrade
runs_on old
top
quiet agentvm suspend "$TAG"
quiet engine wait "$TAG"
quiet engine start "$TAG"
runs_on new
top
inside 'echo unharmed'
quiet engine restart -t 0 "$TAG"
top | grep -o 'sleep 86400'
