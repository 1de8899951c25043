# Docker only: it is about root's sandboxes.
# A command goes through sudo only if root may have the sandbox, and says why only at a prompt.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
# This case changes /etc, so it must be the private one of `with-engine --user`.
[[ $USER == tester && $(findmnt --noheadings --output FSTYPE /etc) == overlay ]]
# Root's shell outlasts the changes to the user's rights.
coproc ROOT { sudo bash; }
as_root() { echo "$1; echo \$?" >&"${ROOT[1]}" && read -ru "${ROOT[0]}" code && ((code == 0)); }
as_root "cp /etc/sudoers $PWD/sudoers; echo $USER:opensesame | chpasswd"
trap 'as_root "cat $PWD/sudoers >/etc/sudoers"' EXIT
may() { as_root "sed '\$d' $PWD/sudoers >/etc/sudoers; echo '${1:+$USER ALL=(ALL) $1}' >>/etc/sudoers"; }
# on_terminal COMMAND: its input stays open until it ends, as a person's does.
mkfifo keys
on_terminal() { script --quiet --return --flush --command "$1" screen <>keys | tr -d '\r'; }

echo "-- a name that Docker rules out, while root keeps no data"
as_root 'mount -t tmpfs tmpfs /var/lib/agentvm'
quiet idle --name "$TAG-plain" --runtime agentvm --memory 256m "$BUSYBOX"
may ''
said agentvm top absent
as_root 'umount /var/lib/agentvm'

echo "-- no right, no terminal, no sudo"
said agentvm top "$TAG-plain"
may ALL
said agentvm top "$TAG-plain"
said agentvm ls --json
said env PATH=/nowhere "$AGENTVM_TEST_BINARY" top "$TAG-plain"

echo "-- a prompt"
on_terminal "agentvm top $TAG-plain" >prompted &
await grep 'Password for' screen
echo opensesame >keys
wait $!
sed -n 1p prompted
grep -o 'sleep 86400' prompted

echo "-- the pager and the colours are the user's"
may 'NOPASSWD: ALL'
repository
agent "$DEV" --user "$(id -u):$(id -g)"
inside 'echo more >>README'
mkdir bin
printf '#!/bin/sh\necho "$(id -un) $(id -Gn) $LESS $(grep -c "$(printf "\\033")")"\n' >bin/own-pager
chmod +x bin/own-pager
PATH=$PWD/bin:$PATH PAGER=own-pager LESS=X TERM=xterm on_terminal "agentvm diff $TAG" | sed 's/ [1-9][0-9]*$/ coloured/'
PATH=$PWD/bin:$PATH PAGER=own-pager NO_COLOR=1 TERM=xterm on_terminal "agentvm diff $TAG"

echo "-- standard input"
echo y | agentvm accept --patch "$TAG" 2>/dev/null | tail -n 1

echo "-- the user's global ignore rules"
mkdir -p ~/.config/git && echo private >~/.config/git/ignore
echo mine >project/private
inside 'echo theirs >private; git add private; git commit -qm theirs'
agentvm diff --json "$TAG" | jq -c '.committed | map(select(.replaces_ignored) | .path)'
rm ~/.config/git/ignore

echo "-- DOCKER_HOST"
as_root 'mv /run/docker.sock /run/moved.sock'
DOCKER_HOST=unix:///run/moved.sock said agentvm fork "$TAG-plain" "$TAG-copy"
as_root 'mv /run/moved.sock /run/docker.sock'

echo "-- a user who has set up a rootless engine means their own"
mkdir -p ~/.config/agentvm && echo 'version = 1' >~/.config/agentvm/config.toml
said agentvm prune --force
rm ~/.config/agentvm/config.toml
