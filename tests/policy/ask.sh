# shellcheck shell=bash
# What the cases of ask mode share. Each has one container, named $TAG.
# shellcheck source=tests/policy/lib.sh
. "${BASH_SOURCE[0]%/*}/lib.sh"
under asking

# request NAME COMMAND: starts it in the guest. `result NAME` waits for it, and prints its output.
request() { engine exec --detach "$TAG" bash -c "{ $2; } >/dev/shm/$1.part 2>&1; mv /dev/shm/$1{.part,}" >/dev/null; }
result() { await engine exec "$TAG" test -e "/dev/shm/$1" && engine exec "$TAG" cat "/dev/shm/$1"; }

# questions: the host and port of each that is open.
questions() { agentvm approve --json "$TAG" | jq -r '.[] | "\(.host):\(.port)"'; }

# question HOST:PORT: prints its id, or fails if it is not open.
question() { agentvm approve --json | jq -er --arg place "$1" '.[] | select("\(.host):\(.port)" == $place) | .id'; }

# answer once|always|never HOST:PORT: waits for that question, and answers it.
answer() { await question "$2" && agentvm approve "--$1" "$(question "$2")" | sed "s/$TAG/NAME/"; }
