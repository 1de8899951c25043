# attach joins the streams of a running container.
c=$(start -i "$BUSYBOX" sh -c 'echo ready >&2; read -r line; echo "read $line"; exit 6')
await logged "$c" ready
# Podman adds an empty line, and only Docker gives the exit code here.
{ engine attach "$c" < <(echo typed; sleep 86400) 2>/dev/null || true; } | grep .
engine wait "$c"
