# The manual's example of a user's own agent works, with a stand-in for its package. Its image is built
# once, and again after it has been removed.
. "${0%/*}/../../lib.sh"
. "$TOOLS/../manual/blocks.sh"
cat >"$SCRATCH/install" <<'END'
install = ['''
cat >/usr/local/bin/my-agent <<'SCRIPT'
#!/bin/sh
echo "arguments: $*"
cat ~/.my-agent/instructions.md && jq -c '.trusted |= (. == [env.PWD])' ~/.my-agent/settings.json
curl --silent --output /dev/null --header "authorization: Bearer $MY_AGENT_KEY" https://api.example.com/
SCRIPT
chmod +x /usr/local/bin/my-agent''']
END
owner_has .config/agentvm/agents/mine.toml \
    "$(shown docs/agents.md 'my-agent' | sed -e "/^install/ { r $SCRATCH/install" -e 'd }')"
owner_has .my-agent/instructions.md 'Be brief.'
owner_has .my-agent/settings.json '{"model": "large", "token": "secret"}'

launch() {
    MY_AGENT_KEY=$KEY agentvm launch mine "$@" 2>"$SCRATCH/said" || ! cat "$SCRATCH/said" >&2
    echo "images built: $(grep -c '^Building localhost/agentvm-mine:' "$SCRATCH/said")"
}
image() { engine images --quiet localhost/agentvm-mine; }
launch -- more
arrivals api.example.com
launch --name second | tail -n 1
first=$(image)
quiet engine rm mine-app second
quiet engine rmi --no-prune "$first"
launch --name third | tail -n 1
[[ $(image) != "$first" ]] && echo "the engine's cache did not supply the old agent"
