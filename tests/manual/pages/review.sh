# The page on review shows what its commands really print.
# shellcheck source=tests/manual/lib.sh
. "$MANUAL/tests/manual/lib.sh"
open_page docs/review.md
mkdir src
seq 2 >src/main.c
image_that 'cd /workspace; seq 3 4 >src/main.c; mkdir .vscode; echo {} >.vscode/tasks.json'
follow profiles.careful
follow agentvm-careful
follow 'agentvm accept'
find . -type f -print -exec cat {} +
close_page
