# shellcheck shell=bash
# What these cases share, besides the helpers of the parity cases.

# broker CONTAINER: the broker's process id.
broker() { pgrep --exact --parent "$(inspect "$1" .State.Pid)" agentvm-broker; }

# descriptors PID, memory PID: how many it has open, and its private KiB.
descriptors() { find "/proc/$1/fd" -mindepth 1 | wc -l; }
memory() { awk '/^Anonymous:/ { print $2 }' "/proc/$1/smaps_rollup"; }

# at_most LIMIT COMMAND...: a condition for await.
at_most() { (($("${@:2}") <= $1)); }

# in_and_out NETWORK HOST: on that network, calls the host's loopback by its name there, and is called.
in_and_out() {
    local c
    python3 -uc '
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
server.accept()[0].sendall(b"hello from the host\n")' >port &
    await test -s port
    run --network "$1" "$BUSYBOX" nc "$2" "$(cat port)"

    c=$(start --network "$1" -p 127.0.0.1::80 -p 127.0.0.1::53/udp "$DEV" python3 -uc '
import socket
tcp, udp = socket.create_server(("", 80)), socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("", 53))
print("ready")
tcp.accept()[0].sendall(b"hello from inside\n")
data, client = udp.recvfrom(100)
udp.sendto(data.upper(), client)
tcp.accept()')
    await logged "$c" ready
    cat <"/dev/tcp/127.0.0.1/$(port "$c" 80)"
    exec 3<>"/dev/udp/127.0.0.1/$(port "$c" 53/udp)"
    echo "UDP from the host" >&3
    head -n 1 <&3
}

# attempt LABEL OPTION...: says whether such a container runs, or what is not supported.
attempt() {
    if run "${@:2}" "$BUSYBOX" true 2>errors; then
        echo "$1: runs"
    else
        echo "$1: $(grep -o -m 1 'sharing [^:]* is not supported' errors || cat errors)"
    fi
}

# configure LINE: puts it at the top of the configuration, until the case ends.
configure() {
    [[ -e original.toml ]] || cp "$AGENTVM_CONFIG" original.toml
    trap 'cat original.toml >"$AGENTVM_CONFIG"' EXIT
    { echo "$1" && cat original.toml; } >"$AGENTVM_CONFIG"
}

# DIAL is a Python program that prints what the server at each of its arguments says, or the error.
export DIAL='
import socket, sys
for path in sys.argv[1:]:
    try:
        client = socket.socket(socket.AF_UNIX)
        client.connect(path)
        print(f"{path}:", client.recv(99).decode())
    except OSError as error:
        print(f"{path}:", type(error).__name__)'

# GREET is one that listens at each of its arguments, and logs each caller and tells it the socket's name.
export GREET='
import os, select, socket, sys
servers = {socket.create_server(it, family=socket.AF_UNIX): os.path.basename(it) for it in sys.argv[1:]}
print("ready", flush=True)
while True:
    for server in select.select(servers, [], [])[0]:
        print("called", servers[server], flush=True)
        server.accept()[0].sendall(b"this is " + servers[server].encode())'

# greet PATH...: runs GREET on the host, with its log in ./calls.
greet() {
    python3 -c "$GREET" "$@" >calls &
    await grep -q ready calls
}
