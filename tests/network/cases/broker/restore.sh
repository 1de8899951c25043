# A restored guest takes the addresses of its new namespace, and its listeners work there.
cp -a "$AGENTVM_TEST_IMAGES/busybox" rootfs
echo hello >rootfs/index.html
runc spec
trap '"$RUNTIME" delete --force "$TAG"' EXIT

# move_to ADDRESS: gives the bundle a new namespace that has it.
move_to() {
    ip netns add "$TAG-$1"
    ip -netns "$TAG-$1" -batch - <<END
link set lo up
link add eth0 up type veth
address add $1/24 dev eth0
END
    python3 - "/run/netns/$TAG-$1" <<'END'
import json, sys
config = json.load(open("config.json"))
config["process"] |= {"terminal": False, "args": ["httpd", "-f", "-h", "/"]}
next(it for it in config["linux"]["namespaces"] if it["type"] == "network")["path"] = sys.argv[1]
json.dump(config, open("config.json", "w"))
END
}
visit() {
    await ip netns exec "$TAG-$1" curl -fsS -o reply "http://$1/"
    echo "$(cat reply) from $("$RUNTIME" exec "$TAG" ip -o -4 address show eth0 | awk '{ print $4 }')"
}

move_to 203.0.113.1
"$RUNTIME" run --detach "$TAG" >&2
visit 203.0.113.1
"$RUNTIME" checkpoint "$TAG"
move_to 203.0.113.2
"$RUNTIME" restore --detach "$TAG" >&2
visit 203.0.113.2
