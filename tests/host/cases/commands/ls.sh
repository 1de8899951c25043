# agentvm ls finds an engine's container by the name that its user gave it, without --root.
# shellcheck source=tests/host/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
c=$(idle --name "$TAG-web" "$BUSYBOX")
row() { agentvm ls --json | jq -r --arg id "$c" --arg kind "$KIND" ".[] | select(.id == \$id) | $1"; }
[[ $(row .name) == "$TAG-web" ]] && echo named
row '.engine == $kind, .state, .memory_bytes > 0, .uptime_seconds < 3600'
agentvm ls | grep -cE "^$TAG-web +${c:0:12} +$KIND +(kvm|emulator) +running +[0-9.]+ [MG]iB +[0-9]"
engine rename "$c" "$TAG-renamed"
[[ $(row .name) == "$TAG-renamed" ]] && echo renamed
remove "$c"
row .name
