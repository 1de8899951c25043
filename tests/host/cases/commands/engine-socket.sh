# Docker only: Podman has no socket unless its service runs.
# A mounted engine's socket works, and agentvm ls flags that container alone.
plain=$(idle "$BUSYBOX")
c=$(idle -v /run/docker.sock:/var/run/docker.sock "$DEV")
engine exec -i "$c" python3 - <<'END'
import socket
daemon = socket.socket(socket.AF_UNIX)
daemon.connect("/var/run/docker.sock")
daemon.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
print(daemon.makefile().readline().strip())
END
for id in "$c" "$plain"; do
    agentvm ls --json | jq --arg id "$id" '.[] | select(.id == $id) | .has_engine_socket'
    agentvm ls | grep "${id:0:12}" | grep -c "can control the host" || true
done
