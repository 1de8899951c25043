# Snapshots from a release that did not store the mounts serve for as long as the engine knows those.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
good=$(fingerprint project)
counter -v "$PWD/project:/workspace"
quiet agentvm snapshot "$TAG"
inside 'rm -r /workspace/src'
quiet engine kill "$TAG"
quiet engine wait "$TAG"
python3 - "$(kept)/snapshots/catalogue.json" <<'END'
import json, sys
catalogue = json.load(open(sys.argv[1]))
del catalogue["mounts"], catalogue["unfinished"]
for point in catalogue["points"]:
    del point["is_automatic"], point["log"]["is_marked"]
json.dump(catalogue, open(sys.argv[1], "w"))
END
said agentvm rewind --files-only "$TAG"
[[ $(fingerprint project) == "$good" ]]
quiet engine rm "$TAG"
said agentvm rewind --files-only "$TAG"
