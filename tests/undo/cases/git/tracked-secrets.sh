# A hidden file that git tracks would look deleted, so the start is refused until `!` lets the file through.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
echo public >project/src/public.pem
echo secret >project/src/key.pem
commit keys
RUNTIME=agentvm-guarded refused src/key.pem -v "$PWD/project:/workspace"
RUNTIME=agentvm-discreet refused src/key.pem -v "$PWD/project:/workspace"
owner rm --quiet --cached src/key.pem
owner commit --quiet --message untrack
RUNTIME=agentvm-discreet refused src/public.pem -v "$PWD/project:/workspace"
RUNTIME=agentvm-guarded agent "$DEV"
inside 'git status --short; ls src | xargs; echo guest >>README; git commit -q -a -m work'
accept
owner diff --name-status main "agentvm/$TAG"
show src/key.pem
