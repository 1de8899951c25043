# The release's audit log reads the same and goes on, and a rule that it was given still holds.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
RUNTIME=agentvm-closed counter
# The broker refuses each of these names itself.
look_up() { inside "nslookup -type=a $1 >/dev/null 2>&1 || true" && await audited "$1"; }
audited() { agentvm audit "$TAG" | grep -q " deny .* $1 "; }
look_up before.test
quiet agentvm deny "$TAG" allowed.test
agentvm audit --json "$TAG" >before.json
upgrade
agentvm audit --json "$TAG" | cmp - before.json
quiet engine restart -t 0 "$TAG"
runs_on new
look_up allowed.test
quiet engine rm --force "$TAG"
agentvm audit "$TAG" | awk '$3 == "dns" { print $2, $4 }' | uniq
said agentvm prune "$TAG"
