# A container that the release started goes on editing, and all of it is accepted while it runs.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
repository
RUNTIME=agentvm-careful edit_under_review
upgrade
runs_on old
inside 'echo later >/workspace/later'
echo later >expected/later
accept_whole
inside 'cat /workspace/src/new.c'
