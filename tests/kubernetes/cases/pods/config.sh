# A running process sees a changed ConfigMap. Secrets and the token are there too.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
settings() { kubectl create configmap settings --from-literal "colour=$1" --dry-run=client --output yaml; }
settings red | quiet kubectl apply --filename -
quiet kubectl create secret generic password --from-literal word=swordfish
trap 'quiet kubectl delete configmap/settings secret/password' EXIT
pod reader <<'END'
securityContext: {runAsUser: 1000, fsGroup: 2000, seccompProfile: {type: RuntimeDefault}}
volumes:
- {name: settings, configMap: {name: settings}}
- {name: password, secret: {secretName: password, defaultMode: 0440}}
containers:
- name: reader
  image: IMAGE
  command: [sh, -c, 'while sleep 0.5; do cat /settings/colour; echo; done']
  securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  volumeMounts: [{name: settings, mountPath: /settings}, {name: password, mountPath: /password}]
END
running reader reader
await said reader reader red
settings blue | quiet kubectl apply --filename -
await said reader reader blue
kubectl logs reader | uniq
inside reader reader sh -c 'stat -Lc "%a %u:%g" /password/word; cat /password/word; echo; ls /var/run/secrets/*/*'
