# shellcheck shell=bash disable=SC2016
# What the upgrade cases add to the undo cases' library. Each case begins with the release installed.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"

# install_build old|new: renames the binary and the kernel into place, as dpkg does. They are hard
# links, so that each build finds its templates again.
install_build() {
    local file
    for file in agentvm vmlinux; do
        [[ $BUILDS/$1/$file -ef $BUILDS/installed/$file ]] || ln --force "$BUILDS/$1/$file" "$BUILDS/installed/$file"
    done
}

# Changes the build, and marks the place in the case's output.
upgrade() {
    install_build new
    if cmp -s "$(command -v agentvm)" "$BUILDS/old/agentvm"; then
        echo "the current build is the release itself" >&2
        return 1
    fi
    echo "-- upgraded"
}

# runs_on old|new [CONTAINER]: says so, if the sandbox's monitor is a process of that build.
runs_on() { cmp "/proc/$(inspect "${2:-$TAG}" .State.Pid)/exe" "$BUILDS/$1/agentvm" && echo "runs on the $1 build"; }

# The guest's edits to `project`, of each kind.
EDITS='echo changed >>src/main.c; echo new >src/new.c; rm README; mv src/deep src/moved; mv blob renamed
    ln -s src/new.c new-link; chmod 755 src/main.c; mkdir new-empty; rmdir empty
    echo ignored >build.log; echo flagged >.envrc'

export GIT_{AUTHOR,COMMITTER}_{NAME=Owner,EMAIL=owner@example.com}

# repository: makes ./project a git repository, and ./expected what it is to become.
repository() {
    project
    echo '*.log' >project/.gitignore
    git -C project init --quiet --initial-branch=main
    git -C project add --all
    git -C project commit --quiet --message=first
    expect_edits
}

expect_edits() {
    cp -a project original
    cp -a project expected
    (cd expected && sh -ec "$EDITS")
}

# edit_under_review [IMAGE]: starts the container, and makes the edits in it.
edit_under_review() {
    quiet container run --detach --name "$TAG" --memory 256m -v "$PWD/project:/workspace" "${1:-$BUSYBOX}" sleep 86400
    inside "cd /workspace; $EDITS"
    agentvm diff --stat "$TAG" 2>&1 | grep -q src/new.c
}

# listing DIR: each name, kind, mode, link and byte below it, apart from .git.
listing() {
    (cd "$1" && find . -mindepth 1 -name .git -prune -o -printf '%p %y %m %l\n' -type f -exec md5sum {} + | sort)
}

# Prints three lines of the patch, and then accepts all that the guest did.
accept_whole() {
    diff <(listing original) <(listing project)
    agentvm diff "$TAG" | grep -x -e +changed -e +new -e -readme | sort
    # Its status may say that the flagged file is left.
    status agentvm accept "$TAG" >&2
    [[ ! -e project/.envrc ]] || echo "the flagged file came unasked"
    [[ ! -e project/.git || ! -e project/build.log ]] || echo "the ignored file came unasked"
    diff <(listing expected | grep -v -e envrc -e build.log) <(listing project | grep -v -e envrc -e build.log)
    quiet agentvm diff "$TAG"
    quiet agentvm accept --flagged --ignored "$TAG"
    diff <(listing expected) <(listing project)
    agentvm diff "$TAG" | grep '^diff ' || echo "accepted whole"
}

install_build old
