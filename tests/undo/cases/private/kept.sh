# No work is lost by a fork, a rename, a `prune` while the project's drive is away, or a new private folder.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
export RUNTIME=agentvm-private
mkdir -p drive away
mount -t tmpfs drive drive
mkdir -p drive/project/web/build
PROJECT=drive/project agent "$BUSYBOX"
PROJECT=drive/project NAME=$TAG-second agent "$BUSYBOX"
inside 'mv web moved 2>&1 | grep -o busy; mkdir other; mv other moved; ls -d moved'
inside 'echo second >node_modules/file' "$TAG-second"
quiet engine stop --time 0 "$TAG-second"
quiet agentvm fork "$TAG" "$TAG-copy"
quiet engine start "$TAG-second"
inside 'cat node_modules/file' "$TAG-second"

quiet engine rm --force "$TAG"{,-second,-copy}
mount --bind drive away
umount drive
agentvm prune "$TAG-second" | grep -F "$PWD" | cut -d' ' -f1
umount away

export RUNTIME=agentvm-private-reviewed
repository
agent "$BUSYBOX"
inside 'mkdir -p web/build; echo work >web/build/report'
quiet engine stop --time 0 "$TAG"
mkdir project/web
engine start "$TAG" >&2 2>stderr || named web/build/report
changes
