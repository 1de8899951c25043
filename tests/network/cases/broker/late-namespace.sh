# Docker 28 and later fill the namespace between `create` and `start`, and run no hook.
cp -a "$AGENTVM_TEST_IMAGES/busybox" rootfs
runc spec
python3 - <<'END'
import json
config = json.load(open("config.json"))
config["process"] |= {"terminal": False, "args": ["wget", "-qO-", "http://198.51.100.1:8000/greeting"]}
json.dump(config, open("config.json", "w"))
END
echo hello >greeting
trap '"$RUNTIME" delete --force "$TAG"' EXIT
"$RUNTIME" create --pid-file pid "$TAG" >reply

link=${TAG#parity-}
ip link add "$link" type veth peer name late netns "$(cat pid)"
ip address add 192.0.2.1/24 dev "$link"
ip address add 198.51.100.1/32 dev "$link"
ip link set "$link" up
rootfs/bin/busybox httpd -f -p 198.51.100.1:8000 &
await curl -fsS http://198.51.100.1:8000/greeting
nsenter --net="/proc/$(cat pid)/ns/net" ip -batch - <<'END'
link set late name eth0
address add 192.0.2.2/24 dev eth0
link set eth0 up
route add default via 192.0.2.1
END
"$RUNTIME" start "$TAG"
await test -s reply
cat reply
