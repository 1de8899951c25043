# A RuntimeClass chooses a profile, which closes the pod's network and logs what it tried.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
trap 'ip address flush dev lo to 203.0.113.0/24' EXIT
for last in 10 11; do ip address add "203.0.113.$last/32" dev lo; done
echo reached >index.html
python3 -m http.server 8000 &>/dev/null &
await curl --fail http://203.0.113.11:8000/

for class in agentvm agentvm-coding; do
    RUNTIME=$class pod $class <<<'containers: [{name: agent, image: IMAGE}]'
    running $class agent
    for last in 10 11; do
        echo "$class, $last: $(inside $class agent wget -qO- "http://203.0.113.$last:8000/" 2>&1 | grep -oE 'reached|403 Forbidden')"
    done
done
agentvm audit default/agentvm-coding/agent | awk '{ print $2, $3, $4 }'
