# What cannot work is refused in one line, and leaves nothing behind. A dry run writes nothing.
# shellcheck source=tests/launch/lib.sh disable=SC2016
. "$LAUNCH_LIB"

refused() { status "$@" 2>&1 | tidy | sed -E "s|$HOME|HOME|; s/\b$KIND\b/ENGINE/"; }

launch --dry-run -- true >"$HERE/plan"
grep -c -e "^$KIND run .*--runtime=agentvm" -e "^$KIND exec .* shell-project true$" "$HERE/plan"
grep -o -e 'registry.npmjs.org' -e 'snapshots = "turns"' "$HERE/plan" | sort -u

(cd ~ && refused launch -- true)
(cd "$HERE" && refused launch -- true)
refused launch --name 'a b' -- true
refused agentvm launch shell --image localhost/missing -- true | tail -n 2
quiet container create --name taken "$BUSYBOX" true
refused launch --name taken -- true
echo 'alow = ["example.com"]' >"$XDG_CONFIG_HOME/agentvm/launch.toml"
refused launch -- true | cut -d ';' -f 1
rm "$XDG_CONFIG_HOME/agentvm/launch.toml"
echo "left: $(find "$XDG_DATA_HOME" -path '*/agentvm/launch/*' | wc -l)"

echo "-- an image cannot bring a profile"
engine commit --change "LABEL parity=$TAG" --change 'VOLUME /dev/agentvm-launch' taken "localhost/$TAG" &>/dev/null
run "localhost/$TAG" true 2>&1 | grep -o 'is reserved for .agentvm launch.' | sort -u

echo "-- settings that are links into the project"
touch launch.toml
ln -s "$PWD/launch.toml" "$XDG_CONFIG_HOME/agentvm/"
refused launch -- true
rm launch.toml "$XDG_CONFIG_HOME/agentvm/launch.toml"

echo "-- a name belongs to one project and one image"
launch -- true 2>&1
refused agentvm launch shell --name shell-project --image "$DEV" -- true
mkdir -p "$HERE/other, \"place\"/project"
cd "$HERE/other, \"place\"/project"
refused launch --name shell-project -- true
launch -- pwd 2>&1 | tidy
