# shellcheck shell=bash
# What these cases share, besides the helpers of the parity cases. They run one at a time.

CLIENTS=localhost/policy-clients
TRUST=localhost/policy-trust
KEY=$(<"$MOCKS/keys/api")
export CLIENTS TRUST KEY
cp "$MOCKS/ca.pem" .
: >"$MOCKS/arrivals"

# under PROFILE: the containers that follow have it.
under() { export RUNTIME=agentvm-$1; }

# inside CONTAINER: runs the script on standard input there. `fails COMMAND...` says that it does.
inside() {
    engine exec "$1" sh -c 'fails() { what=$1; shift; "$@" >/dev/null 2>&1 </dev/null && echo "$what: GOT OUT" || echo "$what: fails"; }
        '"$(cat)"
}

# arrivals [PATTERN]: what has reached the mocks since the last call, each thing once.
arrivals() {
    grep -E "${1-}" "$MOCKS/arrivals" | sort -u | sed 's/^/arrived: /' | grep . || echo "nothing arrived"
    : >"$MOCKS/arrivals"
}

# pings: how many this namespace, where the mocks are, has had.
pings() { awk '$1 == "Icmp:" { if (column) print $column; else for (i = NF; i; i--) if ($i == "InEchos") column = i }' /proc/net/snmp; }

# decisions CONTAINER [PATTERN]: its audit log without times, each line once.
decisions() { agentvm audit "$1" | cut -d ' ' -f 2- | tr -s ' ' | grep -E "${2-}" | sort -u; }

# state_root CONTAINER
state_root() { agentvm ls --json "$1" | sed -n 's/^ *"root": "\(.*\)",/\1/p'; }
