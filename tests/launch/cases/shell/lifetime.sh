# The sandbox runs for as long as some launch uses it, however that ends.
# shellcheck source=tests/launch/lib.sh disable=SC2016
. "$LAUNCH_LIB"

mkfifo "$HERE/hold"
exec 3<>"$HERE/hold"
agentvm launch shell --image "$BUSYBOX" --name box -- sh -c 'echo first >/tmp/mark; echo waiting; cat' \
    <"$HERE/hold" >"$HERE/out" 2>/dev/null &
first=$!
await grep -q waiting "$HERE/out"

agentvm launch shell --name box -- cat /tmp/mark 2>&1
is_running box && echo "running for the first"
kill -KILL $first
await has_stopped box && echo "stopped after SIGKILL"

echo "-- started by the engine, it is as closed"
quiet engine start box
engine exec box sh -c 'echo edit >new; ls /dev | grep -c agentvm-launch; nslookup evil.test >/dev/null 2>&1 || echo blocked'
ls
agentvm launch shell --name box --json -- true | python3 -c '
import json, sys
review = json.load(sys.stdin)
print([file["path"] for file in review["files"]], [host["host"] for host in review["blocked"]])'

echo "-- after the container's removal, the home is still there"
agentvm launch shell --name box -- sh -c 'echo history >~/notes' 2>/dev/null
quiet engine rm box
agentvm launch shell --name box -- sh -c 'cat ~/notes; test -e /tmp/mark || echo "the rootfs is new"' 2>/dev/null
