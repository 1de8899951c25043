# NOTIFY_SOCKET is relayed under run, run --detach, and create with start. Only harmless lines pass.
runc spec
trap '"$RUNTIME" delete --force "$TAG"' EXIT
program='
import os, socket, time
def say(text):
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(text.encode(), os.environ["NOTIFY_SOCKET"])
say("STATUS=starting \x1b[2J, fed every " + os.environ["WATCHDOG_USEC"])
say("MAINPID=1\nNOTIFYACCESS=all")
if not os.path.exists("/mnt/fail"):
    say("MAINPID=1\nREADY=1")
    while not os.path.exists("/mnt/stop"):
        time.sleep(0.1)
    say("WATCHDOG=1")
    say("STOPPING=1")'
mkdir shared
jq --arg root "$AGENTVM_TEST_IMAGES/dev" --arg program "$program" '.root.path = $root |
    .process += {terminal: false, args: ["python3", "-c", $program]} |
    .mounts += [{destination: "/run", type: "tmpfs", source: "tmpfs"}, {destination: "/mnt", source: "shared", options: ["bind"]}]' config.json >new.json
mv new.json config.json
python3 -uc '
import socket, struct
manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
manager.bind("manager.sock")
while True:
    message, control, *_ = manager.recvmsg(4096, socket.CMSG_SPACE(12))
    print(message.decode().strip(), "from", struct.unpack("3i", control[0][2])[0], file=open("heard", "a"), flush=True)' &
await test -S manager.sock
export NOTIFY_SOCKET=$PWD/manager.sock WATCHDOG_USEC=5000000

# finish MAIN: lets the program end, and prints what the service manager has heard.
finish() {
    touch shared/stop
    await grep -q STOPPING heard
    sed -E "s/\b$1\b/MAIN/g; s/from [0-9]+/from the command/" heard
    rm heard shared/stop
}
monitor() { "$RUNTIME" state "$TAG" | jq .pid; }

echo "run:"
"$RUNTIME" run "$TAG" &
await grep -q MAINPID heard
finish $!
wait $!

echo "run --detach:"
"$RUNTIME" run --detach "$TAG" >&2
finish "$(monitor)"
"$RUNTIME" delete --force "$TAG"

echo "create and start:"
"$RUNTIME" create "$TAG" >&2
"$RUNTIME" start "$TAG"
finish "$(monitor)"
"$RUNTIME" delete --force "$TAG"

echo "never ready:"
touch shared/fail
status "$RUNTIME" run --detach "$TAG"
