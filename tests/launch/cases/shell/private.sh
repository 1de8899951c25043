# The owner's sandboxes for a project take turns on its private folders, which are the owner's own.
# shellcheck source=tests/launch/lib.sh disable=SC2016
. "$LAUNCH_LIB"

echo 'private = ["node_modules", "~/.cache/pip"]' >"$XDG_CONFIG_HOME/agentvm/launch.toml"
guest 'for folder in node_modules ~/.cache/pip; do echo kept >$folder/file; test -O $folder; done
    touch ~/.cache/beside' 2>&1 | grep -c node_modules || true
guest 'cat node_modules/file ~/.cache/pip/file' 2>/dev/null
launch --name second -- sh -c 'cat node_modules/file; ls ~/.cache/pip' 2>/dev/null
ls
agentvm prune --private second | cut -d' ' -f1-4
