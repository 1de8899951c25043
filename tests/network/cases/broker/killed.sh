# If the broker is killed, nothing passes, and the container ends with the reason in its log.
. "${0%/*}/../../lib.sh"
c=$(start "$BUSYBOX" sh -c 'echo hello >/tmp/index.html; exec httpd -f -h /tmp')
await listening "$c" 80
url=http://$(address "$c")/
curl -fsS "$url"
kill -KILL "$(broker "$c")"
curl -fsS --max-time 1 "$url" || echo "nothing passes"
await prints false inspect "$c" .State.Running
(($(inspect "$c" .State.ExitCode) != 0)) && echo "the container failed"
engine logs "$c" 2>&1 | grep -o 'the network broker'
