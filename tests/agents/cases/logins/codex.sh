# With no key, a login that is made inside works and lasts. With a key, the login's hosts are closed.
. "${0%/*}/../../lib.sh"
# These hosts are not intercepted, so Codex itself must trust the mocks.
owner_has .config/agentvm/launch.toml "ca_file = '$MOCKS/ca.pem'"
agentvm launch codex -- login --device-auth 2>&1 | grep -o 'Successfully logged in'
agentvm launch codex -- exec Hello
arrivals '/oauth/token|/responses'
blocked codex-app
OPENAI_API_KEY=$KEY agentvm launch codex --dry-run | grep -c chatgpt.com || true
