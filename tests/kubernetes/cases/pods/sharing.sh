# The containers of a pod share localhost, a volume and a host name, and start after its init container.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod pair <<'END'
volumes: [{name: shared, emptyDir: {}}]
initContainers:
- name: first
  image: IMAGE
  command: [sh, -c, 'echo from the init container >/shared/index.html; uname -r >/shared/kernel']
  volumeMounts: [{name: shared, mountPath: /shared}]
containers:
- name: server
  image: IMAGE
  command: [httpd, -f, -p, '127.0.0.1:8080', -h, /www]
  volumeMounts: [{name: shared, mountPath: /www, readOnly: true}]
- name: client
  image: IMAGE
  volumeMounts: [{name: shared, mountPath: /shared}]
END
running pair server client
check_kernel "$(inside pair client cat /shared/kernel)"
await inside pair client wget -qO- http://localhost:8080/
inside pair client sh -c 'wget -qO- http://localhost:8080/
    echo from the client >/shared/index.html
    wget -qO- http://localhost:8080/
    hostname'
inside pair server sh -c 'hostname; touch /www/new 2>&1 || true'
inside pair client ip address show eth0 | grep -c "inet $(field pair .status.podIP)/"
