# Names, address rules, a secret and a question all work over IPv6, and nothing else leaves by it.
. "${0%/*}/../../ask.sh"
under six
# A rootless bridge has no IPv6 route out of it, under runc too.
net=slirp4netns:enable_ipv6=true
((EUID)) || net=$(network six --ipv6 --subnet 2001:db8:5::/64)
c=$(idle --name "$TAG" --network "$net" "$DEV")
has_ipv6() { engine exec "$TAG" curl -f --max-time 5 'http://[2001:db8:1::7]/'; }
await has_ipv6
inside "$c" <<'END'
curl -sS http://www6.example.net/ https://www6.example.net/ 'http://[2001:db8:1::7]/'
bash -c 'head -n 1 </dev/tcp/2001:db8:1::11/2222'
bash -c 'exec 3<>/dev/udp/www6.example.net/123; echo datagram >&3; head -n 1 <&3'
curl -sS -H "x-api-key: $API_KEY" https://api6.example.com/echo | tr -s '*'
END
arrivals '^(tcp|udp)|echo'
inside "$c" <<'END'
fails "an unlisted name" curl -f http://evil6.test/
fails "a bare address" curl -fk 'https://[2001:db8:1::66]/'
fails "an allowed name's bare address" curl -fk 'https://[2001:db8:1::11]/'
fails "another port" bash -c ': </dev/tcp/2001:db8:1::7/22'
fails "an allowed name at another address" curl -fk --resolve 'www6.example.net:443:[2001:db8:1::66]' https://www6.example.net/
fails "a secret's name at another address" curl -fk -H "x-api-key: $API_KEY" --resolve 'api6.example.com:443:[2001:db8:1::7]' https://api6.example.com/
fails "UDP" bash -c 'exec 3<>/dev/udp/2001:db8:1::7/123; echo hi >&3; read -r <&3'
curl -s 'http://[2001:db8:1::66]:8080/'
END
arrivals '^(tcp|udp|http)|evil'
agentvm deny "$TAG" 2001:db8:1::/64
inside "$c" <<<'curl -s http://www6.example.net/'

quiet engine rm --force "$c"
under asking
quiet idle --name "$TAG" --network "$net" "$DEV"
agentvm allow "$TAG" 2001:db8:1::7
await has_ipv6
request name 'curl -sS https://www6.example.net/'
answer once www6.example.net:443
result name
request address 'curl -sS "http://[2001:db8:1::66]/"'
answer always 2001:db8:1::66:80
result address
