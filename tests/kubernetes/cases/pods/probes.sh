# HTTP, TCP and exec probes decide when a container is ready, and when it is started again.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod probed <<END
terminationGracePeriodSeconds: 1
containers:
- name: web
  image: IMAGE
  command: [sh, -c, 'touch /tmp/alive; exec httpd -f -h /tmp']
  startupProbe: {tcpSocket: {port: 80}, periodSeconds: 1, failureThreshold: 600}
  readinessProbe: {httpGet: {port: 80, path: /ready}, periodSeconds: $((SLOW / 3)), timeoutSeconds: $SLOW}
  livenessProbe: {exec: {command: [test, -e, /tmp/alive]}, periodSeconds: $((SLOW / 3)), timeoutSeconds: $((SLOW * 3))}
END
running probed web
echo "ready: $(state probed web .ready)"
inside probed web touch /tmp/ready
await prints true state probed web .ready
echo "ready after $(state probed web .restartCount) restarts"
inside probed web rm /tmp/alive
await prints 1 state probed web .restartCount
running probed web
echo "restarted after status $(state probed web .lastState.terminated.exitCode)"
