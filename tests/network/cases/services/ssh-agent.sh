# The command that the page on the network shows lists the key of an agent on the host.
. "${0%/*}/../../../manual/blocks.sh"
export SSH_AUTH_SOCK=$PWD/agent.sock
ssh-agent -D -a "$SSH_AUTH_SOCK" >&2 &
ssh-keygen -q -t ed25519 -N '' -C tester -f key
await ssh-add key
# shellcheck disable=SC2034 # for type_in
IMAGE=(--label "parity=$TAG" "$SERVICES")
type_in docs/network.md 'ssh-add -l' >listed
ssh-keygen -l -f key.pub | diff - listed && echo "the host's key"
