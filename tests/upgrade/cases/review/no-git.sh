# The release's edits to a folder that is no repository are accepted whole.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
project
expect_edits
RUNTIME=agentvm-careful edit_under_review
quiet engine stop -t 0 "$TAG"
upgrade
accept_whole
