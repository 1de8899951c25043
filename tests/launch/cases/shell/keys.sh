# A key from the environment or from the prompt reaches the API, and neither the guest nor the engine.
# shellcheck source=tests/launch/lib.sh disable=SC2016
. "$LAUNCH_LIB"

(cd "$HERE" && exec python3 "$TOOLS/api.py" 2>/dev/null) &
await test -e "$HERE/keys"
mkdir "$XDG_CONFIG_HOME/agentvm/agents"
cat >"$XDG_CONFIG_HOME/agentvm/agents/fetch.toml" <<'END'
version = 1
command = ["sh", "-c", "echo \"the guest has ${API_KEY-none}\"; wget -qO- --header \"x-api-key: ${API_KEY-own}\" http://203.0.113.10:8080/; eval \"$1\"", "sh"]
keys = ["API_KEY"]
key_help = "Any key will do."

[profile]
allow = ["203.0.113.10:8080"]

[profile.secrets.API_KEY]
env = "MY_KEY"
hosts = ["http://203.0.113.10:8080"]
header = "x-api-key"
END
fetch=(agentvm launch fetch --image "$BUSYBOX")
arrived() { echo "the API got $(tail -n 1 "$HERE/keys")"; }

echo "-- no key, and no terminal"
"${fetch[@]}" 2>&1
arrived

echo "-- from the environment"
mkfifo "$HERE/hold"
MY_KEY=sk-from-env "${fetch[@]}" -- 'echo waiting; cat' <"$HERE/hold" >"$HERE/out" 2>/dev/null &
launched=$!
exec 3>"$HERE/hold"
await grep -q waiting "$HERE/out"
arrived
engine inspect fetch-project >"$HERE/inspected"
engine exec --user 0 fetch-project sh -c 'cat /proc/[0-9]*/environ 2>/dev/null; true' >"$HERE/guest-environment"
grep -rl sk-from-env "$HERE"/{inspected,guest-environment,share/agentvm,config} || echo "it is in no file"
grep -sl 'sk-from-en[v]' /proc/[0-9]*/cmdline || echo "it is in no argument"
grep -sl 'sk-from-en[v]' /proc/[0-9]*/environ | sed 's/environ$/comm/' | xargs cat |
    grep -vx -e agentvm -e agentvm-secrets || echo "it is in no environment but that of launch and its secret reader"
exec 3>&-
wait $launched
head -n 1 "$HERE/out"

echo "-- the engine alone cannot start it"
engine start fetch-project 2>&1 | grep -o 'only .agentvm launch. has this sandbox.s keys'

echo "-- asked for once"
answering 'inside): ' sk-typed -- "${fetch[@]}"
arrived
stat -c %a "$XDG_CONFIG_HOME"/agentvm/keys{,/MY_KEY}
answering -- "${fetch[@]}"
arrived
