# Edits are found from the stored trees, also when a power cut has damaged the caches beside them.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$BUSYBOX"
inside 'echo new >new; rm src/deep/notes; echo more >>src/main.c
    touch -r README /tmp/time; echo README 1<>README; touch -r /tmp/time README; sync'
quiet engine kill "$TAG"
quiet engine wait "$TAG"
# `bases` is the list of touched paths in the first format.
mapfile -t caches < <(find "$(kept)/review" -maxdepth 2 -name copied -o -maxdepth 2 -name bases)
((${#caches[@]}))
for cache in "${caches[@]}"; do
    cp "$cache" whole
    head -c "$(($(stat -c %s whole) / 2))" whole >"$cache"
    changes
    head -c "$(stat -c %s whole)" /dev/zero >"$cache"
    changes
    seq 1000 >"$cache"
    changes
    : >"$cache"
    changes
    rm "$cache"
    changes
done | uniq
quiet engine start "$TAG"
inside 'cat README'
accept
show README new src/deep/notes
