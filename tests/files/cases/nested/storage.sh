# An engine's storage can hold overlay layers in a home, in a volume of its own and in a node's /var.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
mkdir -p image/{usr/local/bin,var/lib/containerd} home own
touch image/usr/local/bin/{containerd,podman}
echo preloaded >image/var/lib/containerd/images
chown 1000:1000 home own
tar -c -C "$AGENTVM_TEST_IMAGES/busybox" . -C "$PWD/image" usr var | quiet engine import - "localhost/$TAG"
trap 'engine rmi --force "localhost/$TAG" >/dev/null' EXIT

# layers FOLDER OPTION...: removes a lower file through an overlay there, and counts the runs.
layers() {
    run --privileged --memory 256m "${@:2}" "localhost/$TAG" unshare -rm sh -ec 'cd "$0"
        mkdir -p lower upper work merged; touch lower/file; rm -f upper/file
        mount -t overlay -o userxattr,lowerdir=lower,upperdir=upper,workdir=work overlay merged
        rm merged/file; echo >>runs; echo "$(stat -fc %T .) $(wc -l <runs)" $(cat images 2>/dev/null)' "$1"
}
var=$(volume var)
for _ in 1 2; do
    layers /home/dev/.local/share/containers --user 1000:1000 -v "$PWD/home:/home/dev"
    layers /home/dev/.local/share/buildkit --user 1000:1000 -v "$PWD/own:/home/dev/.local/share/buildkit"
    layers /var/lib/containerd -v "$var:/var"
done
find home own | sort
