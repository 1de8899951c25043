# Edits that the release held for a container that is gone survive prune, and are accepted whole.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
repository
RUNTIME=agentvm-careful edit_under_review
quiet engine rm --force "$TAG"
upgrade
quiet agentvm prune "$TAG"
accept_whole
