# setup makes an engine that does not know agentvm run it, and doctor then finds no fault.
# It rewrites the engine's file, so it runs alone, and only in with-engine's private /etc.
grep -q '^overlay /etc .*agentvm-engine' /proc/self/mounts
kernel=$(sed -n 's/^kernel = "\(.*\)"/\1/p' "$AGENTVM_CONFIG")
rm "$AGENTVM_CONFIG"
if [[ $KIND == docker ]]; then
    jq 'del(.runtimes)' /etc/docker/daemon.json >without
    cat without >/etc/docker/daemon.json
    kill -HUP "$(</run/docker.pid)"
else
    sed -i '/agentvm/d' /etc/containers/containers.conf
fi
refused() { ! run "$BUSYBOX" true; }
await refused
status quiet agentvm doctor
agentvm setup --kernel "$kernel" | grep -cE "^$KIND +(changed|wrote)"
[[ $(run "$BUSYBOX" uname -r) != "$(uname -r)" ]] && echo "another kernel"
agentvm setup | grep -cE "^(config|$KIND) .* is up to date"
agentvm doctor | grep -cE "^ok +(boot|restore|$KIND|isolation +$KIND run:) "

file=/etc/docker/daemon.json
[[ $KIND == docker ]] || file=/etc/containers/containers.conf
is_sandboxed() { [[ $(engine run --rm --pull never "$BUSYBOX" uname -r) == *-agentvm ]]; }
quiet agentvm setup --default
is_sandboxed && echo "the default"
containerd config dump | grep -c "default_runtime_name = .agentvm."
if [[ $KIND == docker ]]; then cp "$file.before-agentvm" original; else cp $file original; fi
agentvm setup --undo >said
cmp original "$file" && echo "undone"
containerd config dump | grep -c agentvm || true
if [[ $KIND == docker ]]; then
    grep -q 'until: systemctl restart docker' said
    restart-docker
fi
await refused

# The cases that follow need the runtime.
quiet agentvm setup --kernel "$kernel"
run "$BUSYBOX" true
