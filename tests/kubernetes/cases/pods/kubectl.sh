# kubectl's logs, exec, cp and port-forward reach the container.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod web <<'END'
containers:
- name: web
  image: IMAGE
  command: [sh, -c, 'echo page >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; echo out; echo err >&2; sleep 86400']
END
running web web
await said web web err
kubectl logs web | sort
status inside web web sh -c 'echo hello; exit 3' 2>/dev/null
echo input | kubectl exec --stdin web -- tr '[:lower:]' '[:upper:]'
python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' kubectl exec --stdin --tty web -- tty < <(sleep 600) | grep -o /dev/pts/
head -c 1M /dev/urandom >sent
kubectl cp sent web:/tmp/file
kubectl port-forward web 8080:80 >forwarding &
await grep -q Forwarding forwarding
curl --silent --show-error http://127.0.0.1:8080/
curl --silent --show-error http://127.0.0.1:8080/file | cmp - sent && echo "the same file"
