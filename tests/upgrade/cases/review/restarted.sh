# A stopped container finds its edits when the new build starts it, and they are accepted whole.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
repository
RUNTIME=agentvm-careful edit_under_review
quiet engine stop -t 0 "$TAG"
upgrade
quiet engine start "$TAG"
runs_on new
inside 'cd /workspace; cat build.log src/moved/notes; test ! -e README; echo later >later'
echo later >expected/later
accept_whole
