# attach joins the streams of a running container, and gives its exit code.
c=$(start -i "$BUSYBOX" sh -c 'echo ready >&2; read -r line; echo "read $line"; exit 6')
await logged "$c" ready
status engine attach "$c" < <(echo typed; sleep 86400) 2>/dev/null
