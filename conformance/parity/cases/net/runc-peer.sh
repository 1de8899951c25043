# A container and one under runc call each other, and each sees the other's address.
n=$(network mixed)
serve='echo hello >/tmp/index.html; exec httpd -f -vv -p 0.0.0.0:80 -h /tmp'
ours=$(start --network "$n" "$BUSYBOX" sh -c "$serve")
theirs=$(RUNTIME=runc start --network "$n" "$BUSYBOX" sh -c "$serve")
call() {
    await listening "$2" 80
    engine exec "$1" wget -qO- "http://$(address "$2")/"
    await logged "$2" "^$(address "$1"):"
    echo "the server saw the client's address"
}
call "$ours" "$theirs"
call "$theirs" "$ours"
