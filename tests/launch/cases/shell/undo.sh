# In a project's folder, `undo` takes back the last turn of that project's sandbox, and not its home.
# shellcheck source=tests/launch/lib.sh disable=SC2016
. "$LAUNCH_LIB"

(cd "$HERE" && exec python3 "$TOOLS/api.py" 2>/dev/null) &
await test -e "$HERE/keys"
echo 'allow = ["POST 203.0.113.10:8080/v1/*"]' >"$XDG_CONFIG_HOME/agentvm/launch.toml"

echo mine >notes
guest 'turn() { wget -qO- --post-data "{}" http://203.0.113.10:8080/v1/messages; }
    turn; echo good >good
    turn; rm -rf src good notes; echo history >~/history
    turn' 2>&1 | grep -E '^( good| src|WARNING)'
agentvm undo | head -n 1
guest 'cat good ~/history; wc -l <src/main.c' 2>/dev/null

echo "-- it says so if the turn has been accepted"
guest 'turn() { wget -qO- --post-data "{}" http://203.0.113.10:8080/v1/messages; }; turn; rm notes' 2>/dev/null
quiet agentvm accept shell-project
agentvm undo 2>&1 | grep warning
agentvm top shell-project 2>&1 || true
agentvm launch shell ls 2>&1 || true
