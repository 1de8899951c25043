# shellcheck shell=bash disable=SC2034
# What the file-system cases add to the parity cases' library.

# Options that give the dev image the programs of the larger root, which is the same Debian release.
TOOLS=(-v "$FILES/tools/bin:/tools:ro")
for path in /usr /etc/{alternatives,containers,group,passwd}; do
    TOOLS+=(-v "$FILES/root$path:$path:ro")
done

# As the parity cases' await, but slower: these cases wait for minutes, and the polling would starve them.
await() {
    local deadline=$((SECONDS + 30 * SLOW))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: $*" >&2 && return 1; }
        sleep 1
    done
}
