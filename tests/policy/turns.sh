# shellcheck shell=bash disable=SC2016
# What the cases of turn snapshots share. Each case's container is named $TAG.
# shellcheck source=tests/policy/lib.sh
. "${BASH_SOURCE[0]%/*}/lib.sh"
under turning

# sandbox IMAGE [OPTION...]: with ./project at /app, and ./home at /home/agent.
sandbox() {
    mkdir -p project/src home
    seq 3 >project/src/main.c
    quiet idle --name "$TAG" --memory 256m -v "$PWD/project:/app" -v "$PWD/home:/home/agent" -w /app "${@:2}" "$1"
}

# `turn COMMAND` is one turn of an agent: it asks its model, and at once runs what that answers.
AGENT='turn() { answer=$(wget -qO- --post-data "$1" http://api.example.com/script/v1/messages); eval "$answer"; }'

# agent SCRIPT: runs it in the container, where it can call `turn`.
agent() { engine exec "$TAG" sh -ec "$AGENT; $1"; }

# said COMMAND...: its output and errors, without the container's name.
said() { "$@" 2>&1 | sed "s/$TAG/NAME/g"; }

# turns: each snapshot's label, and what that turn changed.
turns() { agentvm snapshots "$TAG" 2>/dev/null | sed -E '1d; s/ +[-0-9T:]+Z +(files only|[0-9.]+ MiB) */ /; s/ $//'; }

# kept: the folder of the container's snapshots.
kept() { echo "$MOCKS/data/$(inspect "$TAG" .Id)/snapshots"; }
