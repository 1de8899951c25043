# The host's folder stays as it was. The patch and `accept` both bring it to what the guest saw.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
project
git -C project init --quiet
cp -a project applied
before=$(fingerprint project)
run --name "$TAG" -v "$PWD/project:/workspace" "$BUSYBOX" sh -ec '
    cd /workspace
    sed -i s/7/seven/ src/main.c; printf "no end" >>README; chmod +x README; : >"a \"b\"	c"
    mv src/deep moved; echo zero | dd of=blob seek=1 conv=notrunc 2>/dev/null
    rm link; mkdir link; ln -s /etc/passwd link/out; rmdir empty
    mkdir -p .git/hooks; echo danger | tee .envrc >.git/hooks/pre-commit; echo harmless >.git/description
    tar -c . >/dev/shm/seen; cat /dev/shm/seen' >seen.tar
mkdir seen
tar -C seen -xf seen.tar
[[ $(fingerprint project) == "$before" ]]

agentvm diff --stat "$TAG"
reviewed
named .envrc link/out .git
git -C applied apply --whitespace=nowarn ../patch
diff -r --no-dereference --exclude .git --exclude empty applied seen
[[ -x applied/README ]]

discard .envrc
accept /workspace/README
accept missing
uncounted accept --flagged
status diff -r --no-dereference --exclude .git project seen
[[ ! -e project/.git/hooks/pre-commit ]]
changes
