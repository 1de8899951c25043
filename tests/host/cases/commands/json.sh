# With --json, setup and doctor print only JSON, with the rows that they otherwise print as lines.
agentvm setup --dry-run --no-register --json >rows
jq -c '(map(keys) | unique), (map(.subject) | unique)' rows
diff <(jq -r '.[].text' rows) <(agentvm setup --dry-run --no-register | cut -c 12-)
mkdir empty
status agentvm --config empty/config.toml doctor --json >rows
head -n -1 rows | jq -c '.[] | select(.verdict == "fail") | [.subject, keys]'
tail -n 1 rows
agentvm --config empty/config.toml doctor --report --json | jq -c 'map(.section) | unique'
