# The containers of a pod share a loopback, their ports, and the pod's published ports.
# Podman only: Docker has no pods.
pod=$(engine --runtime "$RUNTIME" pod create --infra-image "$BUSYBOX" --infra-command 'sleep 86400' -p 127.0.0.1::80)
trap 'engine pod rm --force --time 0 "$pod" >/dev/null' EXIT
web=$(start --pod "$pod" "$BUSYBOX" sh -c 'echo hello from the pod >/tmp/index.html; exec httpd -f -h /tmp')
await listening "$web" 80
run --pod "$pod" "$BUSYBOX" wget -qO- http://localhost/
curl -fsS "http://127.0.0.1:$(port "$web" 80)/"
run --pod "$pod" "$BUSYBOX" sh -c 'httpd -f 2>&1 | grep -o "Address already in use"'
