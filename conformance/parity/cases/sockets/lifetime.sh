# The host sees a container's socket as it is renamed, closed, bound again and killed.
mkfifo orders
start_server() {
    engine exec -i "$c" python3 -uc '
import os, socket, sys, threading
def serve(server, word):
    while True:
        with server.accept()[0] as client:
            client.sendall(word.encode())
for number, line in enumerate(sys.stdin):
    match line.split():
        case ["bind", word]:
            server = socket.create_server("/work/a.sock", family=socket.AF_UNIX)
            if word != "silent":
                threading.Thread(target=serve, args=(server, word), daemon=True).start()
        case ["close"]: server.close()
        case ["unlink"]: os.unlink("/work/a.sock")
        case ["rename"]: os.rename("/work/a.sock", "/work/b.sock")
    print("done", number)' <orders >answers &
    exec 3>orders
}
count=0
order() { echo "$*" >&3 && await grep -q "done $count" answers && count=$((count + 1)); }
dial() {
    python3 -c '
import socket, sys
try:
    client = socket.socket(socket.AF_UNIX)
    client.connect(sys.argv[1])
    print(client.recv(99).decode())
except OSError as error:
    print(type(error).__name__)' "$1"
}
c=$(idle -v "$PWD:/work" "$DEV")
start_server
order bind silent
order close
echo "closed: $(dial a.sock)"
order unlink
echo "unlinked: $(dial a.sock)"
order bind first
echo "bound again: $(dial a.sock)"
order rename
order bind second
echo "renamed: $(dial b.sock), and in its place: $(dial a.sock)"
quiet engine kill "$c"
quiet engine wait "$c"
echo "killed: $(dial a.sock), $(stat -c %F a.sock)"
