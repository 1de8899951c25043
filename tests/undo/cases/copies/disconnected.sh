# A copy is on the networks that its original is on now, and not on the one where that began.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
# The image that a fork commits has the case's label, and is removed with it.
first=$(network first) second=$(network second --internal)
counter --network "$first"
quiet engine network connect "$second" "$TAG"
quiet engine network disconnect "$first" "$TAG"
networks() { engine ps --filter "name=^$1\$" --format '{{.Networks}}' | sed "s/$TAG/NAME/g; s/[][]//g"; }
quiet agentvm fork "$TAG" "$TAG-one"
networks "$TAG-one"

quiet engine network disconnect "$second" "$TAG"
quiet agentvm fork "$TAG" "$TAG-two"
addresses() { inside 'ip -o -4 address | grep -vc " lo " || true' "$1"; }
addresses "$TAG-two"
count "$TAG-two"
quiet engine restart -t 0 "$TAG-two"
addresses "$TAG-two"
