# A restored guest's socket is bound again with its mode, for the host and for the guest's own clients.
. "${0%/*}/../../lib.sh"
mkdir shared
runc spec
trap '"$RUNTIME" delete --force "$TAG"' EXIT
jq --arg root "$AGENTVM_TEST_IMAGES/dev" --arg program "$GREET" '.root.path = $root |
    .process += {terminal: false, args: ["python3", "-c", $program, "/mnt/app.sock"]} |
    .mounts += [{destination: "/mnt", source: "shared", options: ["bind"]}]' config.json >new.json
mv new.json config.json
"$RUNTIME" run --detach "$TAG" >&2
await test -S shared/app.sock
chmod 640 shared/app.sock
python3 -c "$DIAL" shared/app.sock
"$RUNTIME" checkpoint "$TAG"
python3 -c "$DIAL" shared/app.sock
"$RUNTIME" restore --detach "$TAG" >&2
python3 -c "$DIAL" shared/app.sock
stat -c %a shared/app.sock
# A call that went by way of the host would have no process id.
"$RUNTIME" exec "$TAG" python3 -c '
import socket, struct
client = socket.socket(socket.AF_UNIX)
client.connect("/mnt/app.sock")
print(client.recv(99).decode(), "in process", struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])'
