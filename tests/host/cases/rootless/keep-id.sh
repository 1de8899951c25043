# With --userns=keep-id the container's user is the caller, on both sides of a bind mount.
# Podman only: Docker has no such option.
echo mine >before
c=$(idle --userns keep-id --volume "$PWD:/work" "$BUSYBOX")
mine() { sed "s/\b$EUID\b/me/g"; }
engine exec "$c" sh -c 'id -u; stat -c %u /work/before /bin; touch /work/after' | mine
stat -c %u:%g after | mine
engine exec --user 0 "$c" sh -c 'touch /work/roots; stat -c %u /work/roots'
[[ -O roots ]] || echo "root is not me"
rm -f roots
