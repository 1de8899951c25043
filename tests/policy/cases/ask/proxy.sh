# An approved name goes to the proxy, and no address rule answers for a name that was not looked up.
. "${0%/*}/../../ask.sh"
under asking-corporate
quiet idle --name "$TAG" "$BUSYBOX"
for host in outside.example.net near.example.org; do
    engine exec "$TAG" wget -qO- "http://$host/" >fetched &
    await question $host:80
    arrivals
    answer once $host:80
    wait $!
    cat fetched
    arrivals '^(proxy|http)'
done
