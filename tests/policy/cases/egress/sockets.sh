# Under a profile, each Unix socket that leads out needs a rule, and is in the audit log.
. "${0%/*}/../../lib.sh"
. "${0%/*}/../../../network/lib.sh"
mkdir -p shared/allowed
greet mounted.sock other.sock shared/host.sock shared/allowed/{host.sock,docker.sock}
peer=$(RUNTIME=agentvm start -v "$PWD/shared:/shared" "$DEV" python3 -c "$GREET" /shared/peer.sock /shared/allowed/peer.sock)
await logged "$peer" ready

cp "$AGENTVM_CONFIG" original.toml
trap 'cat original.toml >"$AGENTVM_CONFIG"' EXIT
{
    echo "sockets = [\"$PWD/shared\"]"
    sed "/^\[profiles.coding\]$/a sockets = [\"$PWD/mounted.sock\", \"$PWD/shared/allowed\"]" original.toml
} >"$AGENTVM_CONFIG"
c=$(idle -v "$PWD/shared:/shared" -v "$PWD/mounted.sock:/mounted.sock" -v "$PWD/other.sock:/other.sock" "$DEV")
engine exec "$c" python3 -c "$DIAL" /{mounted,other}.sock /shared/{,allowed/}{host,peer}.sock /shared/allowed/docker.sock
decisions "$c" unix | sed "s|$PWD||g"
cat calls
engine logs "$c" 2>&1 | grep -c 'agentvm: refused a connection'
