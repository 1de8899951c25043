# docs/launch.md works as it is typed. tests/agents runs its first block's agents, and this only plans them.
# shellcheck source=tests/launch/lib.sh
. "$LAUNCH_LIB"
# shellcheck source=tests/manual/blocks.sh
. "$TOOLS/../manual/blocks.sh"
mv "$HERE/project" "$HERE/app"
cd "$HERE/app"

(
    # shellcheck disable=SC2317 # the block calls it
    agentvm() { command agentvm "$@" --dry-run | grep -o 'localhost/agentvm-[a-z]*'; }
    type_in docs/launch.md '^agentvm launch claude'
)

launch -- true 2>/dev/null
shown docs/launch.md '^\$ agentvm launch shell' >"$HERE/shown"
answering 'later? ' k -- bash -c "$(sed -n 's/^\$ //p' "$HERE/shown")" | sed '/later?/ { s/ k$//; q }' |
    diff - <(tail -n +2 "$HERE/shown") && echo "as shown"

shown docs/launch.md '^extends' >"$XDG_CONFIG_HOME/agentvm/launch.toml"
launch --dry-run | grep -o -e '"api.github.com"' -e '"docs.rs"' -e '"\.env"' -e 'mode = "ask"' | sort -u
