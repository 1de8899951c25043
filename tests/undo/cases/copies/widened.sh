# A copy has its original's profile, and is refused if that has been widened since the original started.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
# The image that a fork commits has the case's label, and is removed with it.
RUNTIME=agentvm-discreet counter
quiet agentvm fork "$TAG" "$TAG-copy"
agentvm ls --json "$TAG-copy" | grep '"profile"'

cp /etc/agentvm/config.toml config.toml
trap 'cat config.toml >/etc/agentvm/config.toml' EXIT
sed 's/^\[profiles.discreet\]$/&\nallow = ["*"]/' config.toml >/etc/agentvm/config.toml
said agentvm fork "$TAG" "$TAG-wider"
engine ps --all --quiet --filter "name=$TAG-wider"
