# A pod that asks for a shared PID namespace gets no container, and is told why.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod shared <<'END'
shareProcessNamespace: true
restartPolicy: Never
containers: [{name: app, image: IMAGE}]
END
await prints Failed field shared .status.phase
state shared app .state.terminated.message | grep -o 'joining a pid namespace is not supported'
