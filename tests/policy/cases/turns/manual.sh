# The example of docs/turns.md prints what it shows.
. "${0%/*}/../../turns.sh"
. "${0%/*}/../../../manual/blocks.sh"
sandbox "$BUSYBOX"
agent 'turn "echo 4 >>src/main.c; touch src/parser.c"; turn "rm -rf src"; turn :'
plain() { sed -E "s/$TAG/box/; s/[-0-9T:]+Z/TIME/"; }
shown docs/turns.md 'agentvm undo' >example
sed -n 's/^\$ //p' example | while read -r line; do
    echo "\$ $line"
    eval "${line/box/$TAG}" 2>/dev/null
done | plain | diff - <(plain <example)
echo "as shown"
