# A host's socket in a mounted folder is out of reach unless the configuration names it, and the log says so once.
. "${0%/*}/../../lib.sh"
mkdir -p project/run project/other
greet project/{named.sock,secret.sock,run/inside.sock,other/inside.sock}
run -v "$PWD/project:/p" "$DEV" python3 -c "$DIAL" /p/named.sock /p/named.sock 2>log
grep agentvm: log | sed "s|$PWD||"

configure "sockets = [\"$PWD/project/named.sock\", \"$PWD/project/run\"]"
c=$(idle -v "$PWD/project:/var/run/p" "$DEV")
engine exec -w /run/p "$c" python3 -c "$DIAL" named.sock run/inside.sock secret.sock

echo "no other socket can be given such a path:"
engine exec -w /run/p "$c" sh -c '
    try() { "$@" 2>/dev/null && echo "$*: done" || echo "$*: refused"; }
    try mv secret.sock named.sock
    try ln secret.sock run/linked.sock
    try mv other run/other
    try mv run was-run
    try ln -s ../secret.sock run/pointed.sock
    try mv secret.sock renamed.sock'
engine exec -w /run/p "$c" python3 -c "$DIAL" run/pointed.sock renamed.sock
cat calls
