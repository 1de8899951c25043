# The README's tour works as it is typed.
# shellcheck source=tests/manual/lib.sh
. "$MANUAL/tests/manual/lib.sh"
open_page README.md
engine tag "$DEV" debian
# tests/agents runs this with the real agent.
take '^agentvm launch claude'
# These two are the suites themselves.
take '^make demo'
follow '^agentvm setup'
grep -c -- '^6\.12\..*-agentvm$' ../said

export OPENAI_API_KEY=sk-$TAG
follow profiles.coding
follow openai-key
grep -x -e 'agentvm-placeholder.*' -e blocked ../said
grep -q 'deny.*example.com' ../said && echo audited
grep -c "$OPENAI_API_KEY" ../said || true

follow 'agentvm rewind'
grep -x +hi ../said
cat note
engine exec box ls -d /usr/share/git-core
grep -cE '^(box|other) .* running' ../said
quiet engine rmi debian
close_page
