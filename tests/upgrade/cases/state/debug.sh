# `debug` refuses a sandbox that the release started, and logs a guest that the release saved.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
quiet container run --detach --name "$TAG" --memory 256m "$BUSYBOX" sleep 86400
upgrade
runs_on old
status agentvm debug "$TAG" 2>&1 | sed "s/$TAG/NAME/"
inside 'echo unharmed'
quiet agentvm suspend "$TAG"
quiet engine wait "$TAG"
quiet engine start "$TAG"
runs_on new
agentvm debug "$TAG" files kernel >log 2>&1 &
await grep 'an earlier release saved this guest' log
inside 'mkdir /logged'
await grep 'mkdir /logged: ok' log
kill $!
status wait $!
