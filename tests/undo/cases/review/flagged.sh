# A path that could run on the host is accepted only when it is named or asked for. `-p` asks for each file.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
agent "$BUSYBOX"
inside 'mkdir .vscode; echo 1 >.envrc; echo 2 >.vscode/tasks.json; ln -s ../outside link; echo 3 >plain'
quiet accept
show plain .envrc .vscode/tasks.json
reviewed
named .envrc .vscode/tasks.json link
accept
named .envrc .vscode/tasks.json link
uncounted accept '*'
accept .envrc
show .envrc .vscode/tasks.json
reviewed
accept --flagged
readlink project/link
show .vscode/tasks.json

inside 'for file in a b c d; do echo $file >$file; done'
printf '%s\n' n y q | quiet accept -p
grep -q '\[y,n,q\]' stdout stderr
show a b c d
quiet accept -p </dev/null
changes
