# A guest has few questions open, which hold up nothing else, and each is refused after a minute.
. "${0%/*}/../../ask.sh"
c=$(idle --name "$TAG" "$DEV")
request flood 'curl --no-progress-meter --parallel --parallel-immediate --parallel-max 40 "http://h[1-40].example.org/"'
refused() { [[ $(agentvm audit "$TAG" | grep -c 'too many questions') == 24 ]]; }
await refused
questions | wc -l
inside "$c" <<<'curl -sS https://api.example.com/'
no_questions() { [[ ! $(questions) ]]; }
SLOW=$((SLOW + 3)) await no_questions
result flood | sed -n 's/^agentvm: .*:80: //p' | sort | uniq -c
arrivals example.org
agentvm ls --json "$TAG" | jq '.[].blocked_attempts'
