# A rewind to the release's snapshot brings its edits back, and they are accepted whole.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
repository
RUNTIME=agentvm-careful edit_under_review
agentvm snapshot "$TAG" edited
inside 'cd /workspace; rm -r src renamed; echo wrecked >wrecked'
upgrade
quiet agentvm rewind "$TAG" edited
inside 'cat /workspace/src/new.c'
accept_whole
