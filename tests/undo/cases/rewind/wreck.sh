# Memory, an open file, a workspace and the rootfs come back, again and again, and in any order.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
counter -v "$PWD/project:/workspace"
root() { inside 'cd /; find bin usr etc -type f -o -type l | sort | md5sum; md5sum /bin/sh; ls -lLd /bin/*' | md5sum; }
inside 'mkdir -p /usr/lib; seq 1000 >/usr/lib/numbers'
count
agentvm snapshot "$TAG" first
files=$(fingerprint project) system=$(root) pid=$(inspect "$TAG" .State.Pid)
for _ in 1 2 3 4 5; do
    count
    inside 'rm -rf /workspace/* /usr /bin'
    quiet agentvm rewind "$TAG"
    [[ $(fingerprint project) == "$files" && $(root) == "$system" ]]
done

count
inside 'cd /workspace; echo more >>README; mv src lib; chmod 600 blob; echo new >new'
agentvm snapshot "$TAG" second
second=$(fingerprint project)
count
inside 'rm -r /workspace/lib'
said agentvm rewind --dry-run "$TAG" first
for label in first second first second; do
    quiet agentvm rewind "$TAG" $label
    [[ $label == first ]] && expected=$files || expected=$second
    [[ $(fingerprint project) == "$expected" ]]
    echo "$label: $(count)"
done
[[ $(inspect "$TAG" .State.Pid) == "$pid" ]]
agentvm snapshots --json "$TAG" | python3 -c '
import json, sys
first, second = (row for row in json.load(sys.stdin) if not row["automatic"])
print(first["label"], second["label"], second["size_bytes"] < first["size_bytes"] / 2)'
agentvm snapshot --rm "$TAG" first
quiet agentvm rewind "$TAG"
count
agentvm snapshot --rm --all "$TAG"
said agentvm rewind "$TAG"
