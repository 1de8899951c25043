# The rules, a later deny, the key and the CA all hold after a restore. Without the broker, nothing runs.
. "${0%/*}/../../lib.sh"
runc spec
trap 'agentvm delete --force "$TAG"; agentvm prune "$TAG" >/dev/null' EXIT
python3 - "$AGENTVM_TEST_IMAGES/dev" <<'END'
import json, sys
config = json.load(open("config.json"))
config["root"]["path"] = sys.argv[1]
config["process"] |= {"terminal": False, "args": ["sleep", "86400"]}
config["linux"]["namespaces"].remove({"type": "network"})
json.dump(config, open("config.json", "w"))
END
ln -s "$AGENTVM_TEST_BINARY" agentvm-coding
./agentvm-coding run --detach "$TAG" >&2
agentvm deny "$TAG" www.example.org
agentvm exec "$TAG" sh -c 'cp "$SSL_CERT_FILE" /dev/shm/first.pem'
agentvm checkpoint "$TAG"
./agentvm-coding restore --detach "$TAG" >&2
agentvm exec "$TAG" sh -c '
    curl -sS --cacert /dev/shm/first.pem -H "x-api-key: $API_KEY" https://api.example.com/check
    env -i curl -sS https://api.example.com/
    curl -sS https://other.example.org/
    for host in www.example.org evil.test 203.0.113.66; do curl -sf "http://$host/" || echo "$host fails"; done'
arrivals 'www|evil|113.66'

monitor=$(agentvm state "$TAG" | sed -n 's/.*"pid": \(.*\),/\1/p')
kill -KILL "$(pgrep --exact --parent "$monitor" agentvm-broker)"
await prints stopped sh -c 'agentvm state "$TAG" | grep -o stopped'
echo "stopped with its broker"
