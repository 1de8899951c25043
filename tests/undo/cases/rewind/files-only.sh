# The writable mounts come back alone, whether the container runs, has stopped or has been removed.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
mkdir 'a volume' fixed
echo old | tee 'a volume/file' single >fixed/file
counter -v "$PWD/project:/workspace" -v "$PWD/a volume:/workspace/empty" -v "$PWD/single:/single" \
    -v "$PWD/fixed:/workspace/src/deep:ro"
agentvm snapshot "$TAG" good
state() { fingerprint project && fingerprint 'a volume' && fingerprint fixed && cat single; }
good=$(state)
wreck() {
    inside 'cd /workspace; echo bad | tee README new empty/file /single >/in-rootfs; rm blob src/main.c'
    wrecked=$(state)
}
# there_and_back LABEL: restores the mounts, takes that back, and restores them again.
there_and_back() {
    said agentvm rewind --files-only "$TAG"
    [[ $(state) == "$good" ]]
    quiet agentvm rewind --files-only "$TAG" "$1"
    [[ $(state) == "$wrecked" ]]
    quiet agentvm rewind --files-only "$TAG" good
    [[ $(state) == "$good" ]]
}
count
wreck
inside 'cat /workspace/README'
there_and_back before-rewind-1
inside 'cat /workspace/README /single /in-rootfs; wc -l </workspace/src/main.c'
count

wreck
quiet engine kill "$TAG"
quiet engine wait "$TAG"
there_and_back before-rewind-4
quiet engine start "$TAG"
wreck
quiet engine rm --force "$TAG"
said agentvm rewind "$TAG"
said agentvm rewind --files-only --dry-run "$TAG"
there_and_back before-rewind-7

quiet agentvm rewind --files-only "$TAG" before-rewind-7
echo host >>project/README
said agentvm rewind --files-only "$TAG" | grep -v ^agentvm:
quiet agentvm rewind --files-only --force "$TAG"
[[ $(state) == "$good" ]]
quiet agentvm rewind --files-only "$TAG" before-rewind-11
cat project/README

# Another folder that has taken the place of the mount's is left alone.
quiet agentvm rewind --files-only --force "$TAG"
mv project moved
mkdir project
rm -r 'a volume'
said agentvm rewind --files-only "$TAG" before-rewind-12
ls project
