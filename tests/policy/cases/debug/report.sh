# `doctor --report` has what a bug report needs, and nothing private from the configuration.
. "${0%/*}/../../lib.sh"
. "${0%/*}/../../../manual/blocks.sh"
quiet idle --name "$TAG" --memory 256m "$BUSYBOX"
echo private-key >private-key-file
{
    sed '/^\[profiles/,$d' "$AGENTVM_CONFIG"
    cat <<'END'
# private-comment
[profiles.work]
allow = ["private-host.test", "POST hooks.test/private-token"]
proxy = "http://private-user:private-password@private-proxy.test:3128"
hide = ["private-pattern"]
secrets.A = { file = "private-key-file", hosts = ["private-host.test"], header = "x-private-header", placeholder = "private-placeholder" }
secrets.B = { command = ["private-program", "private-argument"], hosts = ["private-host.test"], header = "authorization" }
END
} >config.toml
export AGENTVM_CONFIG=$PWD/config.toml
type_in docs/debugging.md '^agentvm doctor --report'
grep -E '^[A-Z][a-z]+$' report.txt | xargs
grep -cE "^(agentvm +[0-9]|(guest|host) +Linux [0-9]|qemu +QEMU|$KIND +.*[0-9]\.[0-9]|cpu +|kvm +|cgroups +v[12]|ok +boot )" report.txt
grep '^profile ' report.txt
grep -c "^sandbox  *$TAG: running, engine $KIND, .* profile coding" report.txt
grep 'no container will start' report.txt | sort -u
account=$(printf private-user:private-password | base64)
grep -F -e private- -e "$account" -e "$KEY" report.txt || echo "nothing private"

# The errors that quote the configuration do so only for its owner.
sed -i 's/hooks.test/*hooks.test/' config.toml
agentvm doctor | grep -c private-token
status agentvm doctor --report >broken.txt
grep -E '^(config|FAIL|status)' broken.txt
grep private- broken.txt || echo "nothing private"

# A mistake outside the profiles spoils the whole file.
sed -i '1i private-setting = 1' config.toml
status agentvm doctor --report >broken.txt
grep -E '^(config|FAIL|status)' broken.txt
grep private- broken.txt || echo "nothing private"
