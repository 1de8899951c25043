# A saved rule holds for the project's later sandboxes and no other's. The project's files add none.
# shellcheck source=tests/launch/lib.sh
. "$LAUNCH_LIB"

saved() { "$@" 2>&1 | tidy | sed -E 's/_[0-9a-f]{32}//'; }
planned() { launch --dry-run "$@" -- true | grep -o '[a-z]*\.example\.org' | xargs echo planned:; }

mkdir -p .agentvm .config/agentvm
for file in {.,.agentvm,.config/agentvm}/{launch,agentvm}.toml; do echo 'allow = ["own.example.org"]' >"$file"; done
commit "proposed rules"
launch -- true 2>/dev/null
saved agentvm allow --save shell-project stopped.example.org
planned --name second

launch -- sh -c 'echo ready; until test -e /tmp/go; do sleep 0.1; done' >"$HERE/said" 2>&1 &
await grep ready "$HERE/said"
saved agentvm deny --save shell-project running.example.org
agentvm allow shell-project once.example.org
agentvm rules shell-project
# The broker has the saved denial already.
status agentvm allow shell-project running.example.org:80 2>&1
agentvm rules shell-project --remove running.example.org --remove once.example.org 2>&1
agentvm rules shell-project --json | jq -c .rules
engine exec shell-project touch /tmp/go || true
wait $!

(cd src && agentvm rules)
stat -c '%a' "$XDG_CONFIG_HOME/agentvm/projects"
git status --short
cp -r . ../copy
(cd ../copy && agentvm rules && planned)
