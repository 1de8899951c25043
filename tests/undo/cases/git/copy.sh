# The guest's repository has the owner's refs, index and harmless settings, and nothing of the guest's runs on the host.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
unpushed
owner tag v1
owner remote add origin https://me:hunter2@example.org/project.git
owner config core.autocrlf input
owner config http.extraHeader 'Authorization: Bearer hunter2'
owner config credential.helper '!echo password=hunter2'
owner config url.https://hunter2@example.org/.insteadOf https://example.com/
echo "branch 'main' of https://me:hunter2@example.org/project" >project/.git/FETCH_HEAD
mkdir -p project/.git/hooks
echo 'echo hunter2' | install /dev/stdin project/.git/hooks/pre-push
echo staged >project/staged
owner add staged
echo edited >>project/README
remember_git
agent "$DEV"
inside 'git for-each-ref --format="%(refname)" | xargs; git status --short --branch
    git config core.autocrlf; git remote get-url origin; grep -rl hunter2 .git || echo no credentials or hooks'

inside "git commit -q -a -m work; echo '* filter=x diff=x merge=x' >.gitattributes; echo guest >>src/main.c
    for key in core.fsmonitor core.pager diff.external diff.x.textconv filter.x.clean merge.x.driver; do
        git config \$key 'touch $PWD/ran'
    done
    mkdir -p .git/hooks; printf '#!/bin/sh\ntouch $PWD/ran\n' >.git/hooks/reference-transaction
    chmod +x .git/hooks/*"
sed -i 1s/1/owner/ project/src/main.c
changes
uncounted accept --branch
outcome refresh
quiet discard
[[ -e ran ]] || echo nothing ran
git_is_intact
