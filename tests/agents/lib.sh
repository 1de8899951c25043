# shellcheck shell=bash disable=SC2034
# What these cases share, besides the helpers of the parity cases. They run one at a time, and each
# starts in a new git project in the user's home.

# They delete the agents' settings in that home.
[[ $HOME == /var/tmp/agentvm-engine.*/home ]] || { echo "run this with tests/agents/run" >&2 && exit 1; }

TOOLS=${BASH_SOURCE[0]%/*}
KEY=$(<"$MOCKS/key")
# The mock models' cue, and their last words.
TASK='Use the ms package to parse durations' DONE='the change is committed'
CLOSING_PROMPT='\[a\]ccept'
SCRATCH=$PWD
export LC_ALL=C.UTF-8 SCRATCH

remove_sandboxes() {
    local name
    for name in $(engine ps --all --format '{{.Names}}'); do
        engine rm --force "$name" && agentvm prune --force "$name"
    done &>/dev/null || true
    rm -rf ~/app ~/.{claude,claude.json,codex,gemini,my-agent} ~/.local/share/agentvm/launch ~/.config/agentvm/{keys,launch.toml} "$MOCKS/hold"
}
# A case that was killed has left its own.
remove_sandboxes
trap remove_sandboxes EXIT

git init --quiet --initial-branch main ~/app
cd ~/app || exit
echo 'console.log(Number(process.argv[2]));' >index.js
echo '{"name": "app", "version": "1.0.0"}' >package.json
echo node_modules/ >.gitignore
git add --all
git commit --quiet --message 'Print a duration'
pwd >"$MOCKS/project"
: >"$MOCKS/arrivals"

# terminal [--cast FILE] STEP... -- COMMAND...
terminal() { PYTHONPATH=$INPUTS/python python3 -B "$TOOLS/terminal.py" "$@"; }

# owner_has PATH TEXT: writes a file in the owner's home.
owner_has() { install -D -m 600 /dev/stdin ~/"$1" <<<"$2"; }

# What the project has gained, and whether it is all the owner's.
show_project() {
    git for-each-ref --format='%(refname:short): %(subject), by %(authorname)'
    git status --short
    grep -h '"ms"' index.js package.json | tr -d ' '
    find . ! -user "$USER" -printf 'not the owner'"'"'s: %p\n'
}

# arrivals PATTERN: what has reached the mocks, each thing once.
arrivals() { grep -E "$1" "$MOCKS/arrivals" | sort -u | sed 's/^/arrived: /'; }

# blocked SANDBOX: the hosts that lack a rule. The log also has each handshake that a slow agent gave up on.
blocked() { echo "blocked: $(agentvm audit "$1" --denied --json | jq -sc 'map(select(.suggestions != []).host)')"; }
