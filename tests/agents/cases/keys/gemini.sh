# With only a key and no terminal, Gemini CLI edits, installs and commits, and the owner accepts later.
. "${0%/*}/../../lib.sh"
owner_has .gemini/.env "GEMINI_API_KEY=$KEY"
owner_has .gemini/GEMINI.md 'An instruction from the owner.'

# The model's last answer waits for this file, so that the agent is running during the search.
touch "$MOCKS/hold"
GEMINI_API_KEY=$KEY agentvm launch gemini -- --prompt "$TASK" &
until grep -q '^held' "$MOCKS/arrivals"; do kill -0 $! && sleep 1; done
"$TOOLS/find-key" gemini-app
rm "$MOCKS/hold"
wait $!
git log --format='before accept: %s'
quiet agentvm accept gemini-app
show_project
arrivals ':streamGenerateContent|/ms-|instruction' | sed 's|models/[^:]*|MODEL|'
blocked gemini-app
