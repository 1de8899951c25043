# A process whose working directory was deleted finds it the same after a rewind.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
counter -v "$PWD/project:/workspace"
for folder in /workspace/empty /workspace/src/deep /tmp/made; do
    inside "mkdir -p $folder; chmod 710 $folder; cd $folder; sleep 86400 >/dev/null 2>&1 & echo \$! >>/dev/shm/pids"
done
inside 'rm -r /workspace/empty /workspace/src /tmp/made'
look() {
    inside 'for pid in $(cat /dev/shm/pids); do
        stat -Lc "%F %a %h" /proc/$pid/cwd; ls -a /proc/$pid/cwd/; touch /proc/$pid/cwd/new || true
    done 2>&1 | sed "s|/proc/[0-9]*||"'
}
before=$(look) files=$(fingerprint project)
quiet agentvm snapshot "$TAG"
quiet agentvm rewind "$TAG"
look
[[ $(look) == "$before" && $(fingerprint project) == "$files" ]]
