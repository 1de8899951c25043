# A command runs as the caller, in the project's own path, under review and behind a closed network.
# shellcheck source=tests/launch/lib.sh disable=SC2016
. "$LAUNCH_LIB"

cd src
launch -- sh -c 'uname -r | grep -o agentvm; id -u; id -g; pwd; echo "$HOME"; stat -c %u main.c; id -un >/dev/null' \
    >"$HERE/facts" 2>"$HERE/stderr"
uid=$(id -u) gid=$(id -g)
# Rootless Docker maps the caller to root.
[[ ${DOCKER_HOST-} != "unix://${XDG_RUNTIME_DIR-}/docker.sock" ]] || uid=0 gid=0
printf '%s\n' agentvm "$uid" "$gid" "$PWD" "$HOME" "$uid" | diff - "$HERE/facts" && echo "as the caller"
cat "$HERE/stderr"

echo "-- edits are kept, and the status is passed on"
status launch -- sh -c 'cat >new; echo rootfs >/tmp/mark; echo home >~/mark; nslookup evil.test >/dev/null 2>&1; exit 7' \
    <<<"from stdin" 2>&1
ls
has_stopped shell-project && echo stopped

echo "-- the same sandbox, from another folder of the project"
cd "$HERE/project"
agentvm launch shell -- cat src/new /tmp/mark ~/mark 2>/dev/null
[[ -e ~/mark ]] || echo "the owner's home is untouched"
agentvm accept shell-project
[[ $(stat -c %u:%g src/new) == "$(id -u):$(id -g)" ]] && echo "the file is the owner's"
