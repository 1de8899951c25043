# The sample configuration is valid and sizes a guest, and `ls` prints the sample's columns.
# shellcheck source=tests/manual/blocks.sh
. "$MANUAL/tests/manual/blocks.sh"
shown docs/configuration.md '^version = ' >sample.toml
quiet agentvm --config sample.toml policy check

# Only the backend and the kernel must be this host's.
cp "$AGENTVM_CONFIG" original.toml
trap 'cat original.toml >"$AGENTVM_CONFIG"' EXIT
grep -vE '^(version|backend|kernel) ' sample.toml >>"$AGENTVM_CONFIG"
quiet idle --name web "$BUSYBOX"
agentvm ls --json web | jq --argjson host "$(nproc)" '.[0] | .guest_memory_mib, .vcpus == ([$host, 4] | min)'

shown docs/configuration.md '^NAME ' >sample
columns() { awk 'NR == 1 { $1 = $1; print } NR > 1 { print $1, length($2), $3, $5, $7, $NF }'; }
diff <(columns <sample) <(agentvm ls web | columns) && echo "the same columns"
