# A command that is killed at any point loses nothing, and running it again finishes it.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
for number in $(seq 300); do seq "$number" >"project/src/$number"; done
counter -v "$PWD/project:/workspace"
count
files=$(fingerprint project)
delays=(0.01 0.03 0.06 0.1 0.15 0.25 0.4)
for delay in "${delays[@]}"; do
    cut_off "$delay" agentvm snapshot --replace "$TAG" good
    inside true
done
agentvm snapshot --replace "$TAG" good
for delay in "${delays[@]}"; do
    inside 'rm -r /workspace/src; echo wrecked >/workspace/blob'
    cut_off "$delay" agentvm rewind "$TAG"
    quiet agentvm rewind "$TAG"
    [[ $(fingerprint project) == "$files" && $(count) == '1 2' ]]
done
# No file is left of a snapshot that is not listed.
echo $(($(find "$(kept)/snapshots" -name '*.index' | wc -l) - $(agentvm snapshots "$TAG" | grep -c ^before-rewind)))

RUNTIME=agentvm-careful run --name "$TAG-edits" -v "$PWD/project:/workspace" "$BUSYBOX" sh -ec '
    cd /workspace; for file in src/[0-9]*; do echo more >>$file; done
    rm -r src/deep README; echo file >src/deep; mkdir README; tar -c .' >seen.tar
mkdir seen
tar -C seen -xf seen.tar
for delay in 0.005 0.01 0.015 0.02 0.03 0.04 0.05; do cut_off "$delay" agentvm accept "$TAG-edits"; done
agentvm accept "$TAG-edits" >&2 || ! agentvm diff "$TAG-edits" >&2
diff -r --no-dereference project seen && echo accepted
