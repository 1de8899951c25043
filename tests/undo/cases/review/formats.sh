# `diff` gives JSON to scripts, and colour and a pager to a terminal, where the guest's text stays text.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$BUSYBOX"
inside 'printf "\033]0;title\007\n" >>README; mv src/deep/notes notes; sed -i 1d src/main.c; rm .gitignore
    echo 1 >.envrc'
sed -i 1s/1/owner/ project/src/main.c
agentvm diff --json "$TAG" | python3 -c 'import json, sys
report = json.load(sys.stdin)
for file in report["files"]:
    print(*(file[key] for key in ("path", "old_path", "status", "added", "removed")), bool(file["flagged"]), file["conflict"])
print(report["commits"], report["ignored"])'

# looks COMMAND...: what its output has of colour, the pager's mark and the guest's escape sequence.
looks() {
    "$@" >output
    echo "colour $(grep -c -m 1 $'\e\\[[0-9;]*m' output), pager $(grep -c -m 1 ^paged output)," \
        "escape $(grep -c -m 1 $'\e]0;title' output)"
}
terminal() { python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' "$@"; }
unset GIT_PAGER NO_COLOR
export TERM=xterm PAGER='sed s/^/paged/'
looks agentvm diff "$TAG"
looks agentvm diff --color=always "$TAG" src
looks terminal agentvm diff "$TAG"
looks terminal agentvm diff --no-pager --color=never "$TAG"
