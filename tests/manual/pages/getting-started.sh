# The page for new users works as it is typed.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "${BASH_SOURCE[0]%/*}/../lib.sh"
open_page docs/getting-started.md
engine tag "$DEV" debian
follow '^agentvm doctor'
follow 'uname -r'
grep -c -- '^6\.12\..*-agentvm$' ../said

follow '^agentvm ls'
grep -x hello ../said
grep -c '^box .* running' ../said

follow '^agentvm rewind'
tail -1 ../said

follow profiles.python
follow '^agentvm audit'
grep -x blocked ../said
grep -q 'deny.*example.com' ../said && echo audited

follow '^agentvm prune'
agentvm ls --all --json | jq '[.[] | select(.name == "box" or .name == "closed")] | length'
quiet engine rmi debian
close_page
