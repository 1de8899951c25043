# doctor --bench gives a ratio for each task, and leaves no file, process or sandbox behind.
grep -v '^cache_dir' "$AGENTVM_CONFIG" | cat <(echo "cache_dir = \"$PWD/cache\"") - | install -m 644 /dev/stdin config.toml
agentvm --config config.toml doctor --bench --json >rows
jq -r 'map(select(.section == "host").subject) | join(" ")' rows
jq -r '.[] | select(.section == "times") | [.subject, (.text | test("^ *[0-9.]+x  [0-9.]+ ms, runc [0-9.]+ ms"))] | @tsv' rows
ls cache/bench
status pgrep --full "$PWD/cache/bench"
