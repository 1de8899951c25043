# Any TCP can be approved. What is denied, internal or not TCP is refused with no question.
. "${0%/*}/../../ask.sh"
c=$(idle --name "$TAG" "$DEV")
request ssh 'head -n 1 </dev/tcp/git.example.com/22'
answer once git.example.com:22
result ssh
request talker 'exec 3<>/dev/tcp/git.example.com/2222; echo echoed >&3; head -n 2 <&3'
answer once git.example.com:2222
result talker
request address 'curl -sS http://203.0.113.66/'
await question 203.0.113.66:80
agentvm allow "$TAG" 203.0.113.0/24:80
result address

# An approval does not lead inside, to a denied address, or to a server that is not the name's.
quiet arrivals
for how in once always; do
    request "$how" 'curl -sS http://loopback.example.net:8080/ | head -n 1'
    answer "$how" loopback.example.net:8080
    result "$how"
done
request fenced 'curl -sS http://fenced.example.net/'
answer once fenced.example.net:80
result fenced
request elsewhere 'curl -fks --resolve www.example.org:443:203.0.113.66 https://www.example.org/ || echo refused'
answer once www.example.org:443
result elsewhere

inside "$c" <<'END'
fails "a denied name" curl -f https://upload.example.org/
fails "a denied address" curl -f http://192.0.2.7/
fails "an internal name" getent hosts printer.local
fails "a service" getent hosts db
fails "an internal address" curl -f http://127.0.0.2:8080/
fails "a request outside its host's rule" curl -f -d x https://docs.example.org/
fails "neither TLS nor HTTP" bash -c 'exec 3<>/dev/tcp/raw.example.org/443; echo hi >&3; read -r <&3'
fails "UDP" bash -c 'exec 3<>/dev/udp/time.example.org/123; echo hi >&3; read -r <&3'
END
arrivals '^(tcp|udp|http)|upload|printer|raw|time'
decisions "$TAG" '^ ask (tcp|tls|http)' | cut -d ' ' -f 4
agentvm policy check asking www.example.org:443 upload.example.org:443 10.0.0.1:443
