# shellcheck shell=bash disable=SC2016
# What the cases of review add to lib.sh. The owner works in ./project, and the guest in /workspace.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"

export RUNTIME=agentvm-careful
HERE=$PWD
unset NAME PROJECT
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_OPTIONAL_LOCKS=0
export GIT_AUTHOR_NAME=Owner GIT_AUTHOR_EMAIL=owner@example.org
export GIT_COMMITTER_NAME=Owner GIT_COMMITTER_EMAIL=owner@example.org

owner() { git -C "$HERE/project" "$@"; }

# repository [DIR]: makes a repository with one commit on main, by default in ./project.
repository() {
    local top=${1:-project}
    git init --quiet --initial-branch main "$top"
    mkdir -p "$top/src/deep"
    seq 20 >"$top/src/main.c"
    echo notes >"$top/src/deep/notes"
    echo readme >"$top/README"
    printf '%s\n' node_modules/ '*.log' >"$top/.gitignore"
    commit first "$top"
}

# commit SUBJECT [DIR]: the owner commits everything.
commit() { git -C "${2:-project}" add --all && git -C "${2:-project}" commit --quiet --message "$1"; }

# unpushed: gives the project work that exists nowhere else, on the branch `mine` and in the stash.
unpushed() {
    owner switch --quiet --create mine
    echo mine >project/mine
    commit mine
    owner switch --quiet main
    echo stashed >>project/README
    owner stash --quiet
}

# agent IMAGE [OPTION...]: starts the container $NAME (or $TAG) with ./$PROJECT (or ./project) at /workspace.
agent() {
    quiet idle --name "${NAME:-$TAG}" --memory 256m -v "$HERE/${PROJECT:-project}:/workspace" -w /workspace \
        --env=GIT_{AUTHOR,COMMITTER}_NAME=Agent --env=GIT_{AUTHOR,COMMITTER}_EMAIL=agent@example.org \
        "${@:2}" "$1"
}

# outcome COMMAND [ARG...]: runs agentvm on the container, and prints one line with its verdict and status.
outcome() {
    local status=0 verdict
    agentvm "$1" "$TAG" "${@:2}" >"$HERE/stdout" 2>"$HERE/stderr" || status=$?
    cat "$HERE/stderr" >&2
    verdict=$(grep -E '^(accepted [0-9]+ change|discarded [0-9]+ change|conflict )' "$HERE/stdout" | tr '\n' ,)
    echo "$*: ${verdict//,/, }status $status" | sed "s|$HERE|PWD|g"
}
accept() { outcome accept "$@"; }
discard() { outcome discard "$@"; }

# uncounted COMMAND [ARG...]: the same without the number of changes.
uncounted() { outcome "$@" | sed -E 's/(accepted|discarded) [0-9]+ changes?, //'; }

# changes [ARG...]: prints the paths that `diff --stat` lists, on one line. They then count as shown.
changes() {
    agentvm diff --stat "$TAG" "$@" >"$HERE/stdout" 2>"$HERE/stderr" || echo "diff failed: $(<"$HERE/stderr")"
    echo "changes${*:+ $*}:$(sed -n 's/^\( .*[^ ]\) * | .*/\1/p' "$HERE/stdout" | tr -d '\n')" | sed "s|$HERE|PWD|g"
}

# reviewed [ARG...]: the owner reads the patch, which is left in ./patch.
reviewed() { agentvm diff "$TAG" "$@" >"$HERE/patch" 2>"$HERE/stderr" || ! cat "$HERE/stderr" >&2; }

# named WORD...: prints those of the words that the last of the commands above wrote to stderr.
named() {
    local word found=
    for word; do ! grep -qwF -- "$word" "$HERE/stderr" || found+=" $word"; done
    echo "named:$found"
}

# refused WORD OPTION...: prints whether a container with these options is refused, in words that have WORD.
refused() {
    if run "${@:2}" "$BUSYBOX" true >&2 2>"$HERE/stderr"; then echo started; else echo "refused, $(named "$1")"; fi
}

# show FILE...: prints each of the project's files on one line.
show() {
    local file
    for file; do
        if [[ -e $HERE/project/$file ]]; then echo "$file: $(xargs <"$HERE/project/$file")"; else echo "$file is absent"; fi
    done
}

# branches [DIR]: prints each branch with the subjects of its commits.
branches() {
    local branch
    for branch in $(git -C "${1:-project}" for-each-ref --format '%(refname:short)' refs/heads); do
        echo "${branch/$TAG/NAME}: $(git -C "${1:-project}" log --first-parent --format=%s "$branch" | paste -sd ,)"
    done
}

# git_files: lists the sums of all files in the project's git directories, but for objects and agentvm's branches.
git_files() {
    find "$HERE/project" -path '*/.git/*' \( -name objects -o -path '*/refs/heads/agentvm' \) -prune -o \
        \( -path '*/.git/*' -o -name .git \) -type f -exec md5sum {} + | sort -k 2
}

# remember_git, and later git_is_intact: prints what has changed among those files, and what fsck finds.
remember_git() { git_files >"$HERE/git-files"; }
git_is_intact() {
    if git_files | diff "$HERE/git-files" - && owner fsck --strict --no-dangling 2>&1; then
        echo "the owner's repository is intact"
    fi
}

# model SEED STEPS: runs the property test in model/, with a project and a container of its own.
model() (
    mkdir "$1" && cd "$1" && HERE=$PWD
    repository upstream
    rm upstream/.gitignore
    for file in a b c; do seq -f "$file%g" 12 >"upstream/src/$file"; done
    commit more upstream
    git clone --quiet upstream project
    unpushed
    echo uncommitted >>project/src/a
    agent "$DEV" -v "$PWD/upstream:$PWD/upstream:ro"
    python3 -B "${REVIEW_LIB%/*}/model/run.py" "$1" "$2"
    quiet engine rm --force "$TAG"
)
