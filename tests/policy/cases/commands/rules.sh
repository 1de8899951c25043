# Added rules are listed, suggested, removed and saved, and another profile's mistake stops none of it.
. "${0%/*}/../../lib.sh"
cp "$AGENTVM_CONFIG" before.toml
trap 'cat before.toml >"$AGENTVM_CONFIG"' EXIT
printf '[profiles.broken]\ndenny = []\n' >>"$AGENTVM_CONFIG"
cp "$AGENTVM_CONFIG" broken.toml
under empty
c=$(idle --name "$TAG" "$BUSYBOX")
visit() { engine exec "$c" wget -qO- "http://$1/" 2>/dev/null || echo "$1 fails"; }
agentvm rules "$TAG"
for host in www.example.org git.example.com evil.test api.example.com; do visit $host; done
agentvm allow "$TAG" www.example.org git.example.com:22
agentvm deny --json "$TAG" evil.test | jq -c .
visit www.example.org
agentvm rules "$TAG"
agentvm audit "$TAG" --suggest
agentvm audit "$TAG" --suggest --json

agentvm rules "$TAG" --remove WWW.example.org
visit www.example.org
status agentvm rules "$TAG" --remove www.example.org 2>&1

agentvm allow --save "$TAG" api.example.com 2>&1 | sed "s|$MOCKS/||"
visit api.example.com
diff broken.toml "$AGENTVM_CONFIG" | grep '^[<>]'
run "$BUSYBOX" wget -qO- http://api.example.com/

quiet engine stop --time 0 "$c"
agentvm rules "$TAG" --remove evil.test
agentvm rules --json "$TAG" | jq -c '.rules[]'
status agentvm allow --save "$TAG" a.test 2>&1 | sed "s/$TAG/NAME/"
