# A stopped container starts from the release's snapshot, whose edits are accepted whole.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
repository
RUNTIME=agentvm-careful edit_under_review
agentvm snapshot "$TAG" edited
inside 'cd /workspace; rm -r src renamed; echo wrecked >wrecked'
quiet engine stop -t 0 "$TAG"
upgrade
quiet agentvm rewind "$TAG" edited
quiet engine start "$TAG"
inside 'cat /workspace/src/new.c'
accept_whole
