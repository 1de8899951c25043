# Ctrl-C at any moment of a fork leaves no container and no image, and the original goes on.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
engine images --all --quiet | sort >before
counter
# Until it is too late. As a terminal does, timeout signals the whole process group.
for ((tenths = 1; ; tenths += 1 + tenths / 4)); do
    ! timeout --preserve-status --signal=INT "${tenths}e-1" agentvm fork "$TAG" "$TAG-copy" >/dev/null || break
    if engine container inspect "$TAG-copy" &>/dev/null; then
        # The signal came when the copy was complete.
        break
    fi
    engine images --all --quiet | sort | diff before -
    [[ ! -e $(kept)/fork ]]
done
((tenths > 1))
count
count "$TAG-copy"
quiet engine rm --force "$TAG-copy"
quiet agentvm prune "$TAG-copy"
