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
