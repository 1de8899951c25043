# Review works with a data_dir that is itself on overlayfs.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir lower upper work
repository
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay /var/lib/agentvm
trap 'engine rm --force "$TAG" >&2; umount --lazy /var/lib/agentvm' EXIT
agent "$BUSYBOX"
inside 'echo guest >>README; mv src/deep moved'
show README
changes
uncounted accept
show README moved/notes
