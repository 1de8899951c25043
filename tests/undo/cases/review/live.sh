# Edits are settled while the guest runs, a conflict overwrites nothing, and a rewind covers them.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
project
counter -v "$PWD/project:/workspace"
agentvm snapshot "$TAG"
inside 'cd /workspace; echo guest | tee -a README src/main.c src/deep/notes >new'
echo host >>project/README
accept
ls project
discard README new
inside 'cat /workspace/README; ls /workspace'
accept src/deep
inside 'echo again >>/workspace/src/deep/notes'
reviewed src/deep
accept src/deep
cat project/src/deep/notes

quiet agentvm snapshot "$TAG" edited
inside 'cd /workspace/src; mv ../src ../lib; cat deep/notes; rm -r /workspace/*'
quiet agentvm rewind "$TAG"
agentvm diff "$TAG" | tail -n 2
quiet engine restart -t 0 "$TAG"
inside 'tail -n 1 /workspace/src/main.c'
