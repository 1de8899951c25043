# A request that no rule covers waits, with nothing looked up or dialled, for once, always or never.
. "${0%/*}/../../ask.sh"
c=$(idle --name "$TAG" "$DEV")
both_wait() { [[ $(agentvm audit "$TAG" | grep -c 'ask  *tls') == 2 ]]; }
for name in a b; do request $name 'curl -sS https://WWW.example.org./'; done
await both_wait
questions
arrivals
inside "$c" <<<'curl -sS https://api.example.com/'
id=$(question www.example.org:443)
answer once www.example.org:443
result a
result b

request c 'curl -sS https://www.example.org/'
await question www.example.org:443
status agentvm approve --always "$id" 2>&1 | sed "s/$id/ID/"
answer always www.example.org:443
result c
inside "$c" <<<'curl -sS https://www.example.org/'

quiet arrivals
request d 'curl -sS http://evil.test/'
answer never evil.test:80
result d
inside "$c" <<<'fails "again" curl -f http://evil.test/'
arrivals
decisions "$TAG" 'www|evil'
