# With only a key, Claude Code reaches its prompt, edits, installs and commits, and the owner accepts.
. "${0%/*}/../../lib.sh"
owner_has .claude.json "{\"primaryApiKey\": \"$KEY\"}"
owner_has .claude/.credentials.json "{\"claudeAiOauth\": {\"accessToken\": \"$KEY\"}}"
# An emulator would spend most of its time on the spinner.
owner_has .claude/settings.json "{\"prefersReducedMotion\": true, \"env\": {\"ANTHROPIC_API_KEY\": \"$KEY\"}}"
owner_has .claude/CLAUDE.md 'An instruction from the owner.'
before=$(tar -C ~ -c .claude .claude.json | sha256sum)

ANTHROPIC_API_KEY=$KEY terminal --cast "$MOCKS/claude.cast" \
    see 'bypass permissions on' type "$TASK" see "$DONE" \
    run "$TOOLS/find-key claude-app; git log --format='before accept: %s'" \
    type /exit see "$CLOSING_PROMPT" type a -- agentvm launch claude
show_project
arrivals '/v1/messages|/ms-|instruction'
blocked claude-app
[[ $(tar -C ~ -c .claude .claude.json | sha256sum) == "$before" ]] && echo "the owner's settings are as they were"

echo "== a subscription's token goes on with the same conversation"
: >"$MOCKS/arrivals"
CLAUDE_CODE_OAUTH_TOKEN=$KEY agentvm launch claude -- --continue --print 'And now?'
arrivals /v1/messages
