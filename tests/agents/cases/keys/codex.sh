# With only a key, Codex reaches its prompt, edits, installs and commits, and the owner accepts.
. "${0%/*}/../../lib.sh"
owner_has .codex/auth.json "{\"OPENAI_API_KEY\": \"$KEY\"}"
owner_has .codex/config.toml "tui.animations = false
mcp_servers.docs = { url = 'https://example.org', http_headers.key = '$KEY' }"
owner_has .codex/AGENTS.md 'An instruction from the owner.'

OPENAI_API_KEY=$KEY terminal --cast "$MOCKS/codex.cast" see 'GPT-' type "$TASK" see "$DONE" \
    run "$TOOLS/find-key codex-app; git log --format='before accept: %s'" \
    type /quit see "$CLOSING_PROMPT" type a -- agentvm launch codex
show_project
arrivals '/v1/responses|/ms-|instruction'
blocked codex-app
