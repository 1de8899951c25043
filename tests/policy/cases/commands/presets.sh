# policy prints presets and whole profiles, also as JSON, and never a proxy's password.
. "${0%/*}/../../lib.sh"
cat >mine.toml <<'END'
[profiles.pypi]
extends = ["pypi", "github"]
proxy = "http://me:password@proxy.test:3128"
secrets.GH_TOKEN.command = ["true"]

[profiles.typo]
extends = ["githb"]
END
policy() { agentvm --config mine.toml policy "$@"; }
policy presets | grep '^pypi' | tr -s ' '
policy presets --json | jq -c '.[] | select(.name == "pypi")'
policy presets pypi --json | jq -c .
policy list --json | jq -c .
policy show pypi | grep -v '^    '
policy show pypi --json | jq -c '[.allow[0], .proxy, .secrets.GH_TOKEN.header]'
policy check --json pypi | jq -c '.[] | [.name, .secrets, .notes]'
policy check --json pypi https://pypi.org https://upload.pypi.org | jq -c '.[] | [.target, .allowed]'
status policy check 2>&1 | sed "s|$PWD/||"
