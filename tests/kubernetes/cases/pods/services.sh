# One pod finds another by a Service's name, and the node reaches it by the Service's address and port.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
trap 'quiet kubectl delete service web web-pods' EXIT
pod server <<'END'
containers:
- name: web
  image: IMAGE
  command: [sh, -c, 'echo served >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
END
pod client <<<'containers: [{name: main, image: IMAGE}]'
quiet kubectl label pod server app=web
quiet kubectl expose pod server --name web --port 80 --target-port 8080 --type NodePort
quiet kubectl expose pod server --name web-pods --port 8080 --cluster-ip None
running server web
running client main

service() { kubectl get service web --output "jsonpath={$1}"; }
fetch() { inside client main timeout 20 wget -qO- "http://$1/"; }
for name in web web.default.svc.cluster.local web-pods:8080; do
    await fetch $name
    echo "$name: $(fetch $name)"
done
fetch absent 2>&1 | grep -o "bad address 'absent'"
# The node has no default route, which would lead there.
ip route replace 203.0.113.128/25 dev cni0
echo "from the node: $(curl --silent --max-time 60 "http://$(service .spec.clusterIP)/")"
echo "by the node's port: $(curl --silent --max-time 60 "http://192.0.2.1:$(service '.spec.ports[0].nodePort')/")"
