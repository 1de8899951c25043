# shellcheck shell=bash
# What the cases of launch share. Each has its own folders for the owner's settings and sandboxes,
# and starts in a git project, ./project.

HERE=$PWD
TOOLS=${LAUNCH_LIB%/*}
export XDG_CONFIG_HOME=$HERE/config XDG_DATA_HOME=$HERE/share
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
export GIT_{AUTHOR,COMMITTER}_NAME=Owner GIT_{AUTHOR,COMMITTER}_EMAIL=owner@example.org
mkdir -p config/agentvm share
# Rootless Podman keeps its images there.
[[ ! -d ~/.local/share/containers ]] || ln -s ~/.local/share/containers share/

remove_sandboxes() {
    local folder
    for folder in "$XDG_DATA_HOME"/agentvm/launch/*/; do
        folder=${folder%/}
        engine rm --force "${folder##*/}" &>/dev/null || true
        agentvm prune --force "${folder##*/}" &>/dev/null || true
    done
}
trap remove_sandboxes EXIT

commit() { git add --all && git commit --quiet --message "$1"; }

git init --quiet --initial-branch main project
cd project || exit
mkdir src
seq 20 >src/main.c
echo node_modules/ >.gitignore
commit first

# launch [OPTION...] -- COMMAND...: runs it in the sandbox, which has the image $IMAGE or else $BUSYBOX.
launch() { agentvm launch shell --image "${IMAGE:-$BUSYBOX}" "$@"; }

# guest SCRIPT: the same for a shell script.
guest() { launch -- sh -euc "$1"; }

# answering [PROMPT ANSWER]... -- COMMAND...: runs it on a terminal, and types each answer at its prompt.
answering() { python3 "$TOOLS/terminal.py" "$@" | tidy; }

# tidy: drops what differs from run to run.
tidy() { sed -E -e "s|$HERE|HERE|g" -e 's/\r$//' -e 's/\b[0-9a-f]{10}\b/COMMIT/'; }

is_running() { [[ $(inspect "$1" .State.Running) == true ]]; }
has_stopped() { [[ $(inspect "$1" .State.Status) == exited ]]; }
