# Folders that the guest has nested deeper than we have descriptors are removed with their review.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$DEV"
inside 'echo edit >README; cd .git; python3 -c "
import os
for _ in range(1200):
    os.mkdir(\"a\")
    os.chdir(\"a\")"'
folder=$(kept)
quiet engine stop -t 0 "$TAG"
(ulimit -n 1024 && quiet agentvm prune --force "$TAG")
[[ -e $folder/review ]] || echo removed
