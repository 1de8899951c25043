# An arm64 image runs through the host's QEMU, which the image does not have and cannot see.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
register_arm64
run --platform linux/arm64 "localhost/$TAG" uname -m
c=$(start -i --platform linux/arm64 "localhost/$TAG" cat)
echo "in an exec: $(engine exec "$c" sh -c 'uname -m')"
engine pause "$c" >/dev/null && engine unpause "$c" >/dev/null
echo "after a pause: $(engine exec "$c" uname -m)"
engine exec "$c" ls -a / /dev | grep binfmt || echo no trace in /dev
echo 0 >$BINFMT/qemu-aarch64
echo "disabled: $(run --platform linux/arm64 "localhost/$TAG" uname -m 2>&1 | grep -io -m 1 'exec format error')"
