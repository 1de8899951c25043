# A private folder takes more than the guest's memory, outlasts a kill, and gives its space back.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
export RUNTIME=agentvm-private
mkdir project
(cd project && seq 3000 | xargs touch && mkdir node_modules)
agent "$BUSYBOX" --memory 64m
megabytes() {
    agentvm prune --private --dry-run --json "$TAG" | python3 -c 'import json, sys; print(json.load(sys.stdin)[0]["size_bytes"] >> 20)'
}
has_shrunk() { inside sync && (($(megabytes) < 20)); }
inside 'ls | wc -l; ls | grep -c node_modules
    dd if=/dev/zero of=node_modules/big bs=1M count=150 status=none; echo last >node_modules/small'
quiet engine restart --time 0 "$TAG"
inside 'stat -c %s node_modules/big; cat node_modules/small'
(($(megabytes) >= 150)) && echo the disk has grown
inside 'rm node_modules/big'
await has_shrunk && echo the space is back
