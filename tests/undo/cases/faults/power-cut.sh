# After the host has gone down with the log open, a rewind uses what is sound and says so.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
counter -v "$PWD/project:/workspace"
quiet agentvm snapshot "$TAG"
echo 00000000-0000-4000-8000-000000000000 >boot_id
# rebooted COMMAND...: runs it with another boot id, in a mount namespace of its own.
rebooted() { unshare --mount sh -ec 'mount --bind boot_id /proc/sys/kernel/random/boot_id; exec "$@"' sh "$@"; }

# A container that has ended in order leaves no doubt.
inside 'echo first >/workspace/README'
quiet engine kill "$TAG"
quiet engine wait "$TAG"
is_closed() { ! compgen -G "$(kept)/snapshots/*.open-*"; }
await is_closed
said rebooted agentvm rewind --dry-run --files-only "$TAG"

quiet engine start "$TAG"
inside 'echo synced >/workspace/src/main.c; sync /workspace/src/main.c'
segment=$(find "$(kept)/snapshots" -name '*.undo' | sort -V | tail -n1)
synced=$(stat -c %s "$segment")
inside 'echo unsynced >/workspace/src/deep/notes'
truncate -s $((synced + 10)) "$segment"
said rebooted agentvm rewind "$TAG"
cat project/README project/src/deep/notes
wc -l <project/src/main.c
