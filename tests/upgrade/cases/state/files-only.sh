# The release's snapshot restores the mounts of a container that had stopped, and that can be taken back.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
project
counter -v "$PWD/project:/workspace"
before=$(fingerprint project)
agentvm snapshot "$TAG" before
inside 'cd /workspace; echo changed >>README; rm -r src blob'
wrecked=$(fingerprint project)
quiet engine stop -t 0 "$TAG"
upgrade
said agentvm rewind --files-only "$TAG"
[[ $(fingerprint project) == "$before" ]]
quiet agentvm rewind --files-only "$TAG" before-rewind-1
[[ $(fingerprint project) == "$wrecked" ]]
