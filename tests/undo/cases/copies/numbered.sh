# A user that is only a number has the same ids in the copy, and a device and a mount come along.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
# The image that a fork commits has the case's label, and is removed with it.
mkdir a:b
counter --user 1234 --tmpfs /tmp:mode=1777 --device /dev/null:/dev/other --mount "type=bind,source=$PWD/a:b,target=/colon,readonly"
said agentvm fork "$TAG" "$TAG-copy"
count "$TAG-copy"
quiet engine restart -t 0 "$TAG-copy"
inside 'id -u; id -G; test -c /dev/other; touch /colon/new 2>&1 || true' "$TAG-copy"
