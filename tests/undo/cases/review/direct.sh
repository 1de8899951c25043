# Only what `direct` covers is written directly, and what review cannot hold is refused by name.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project out cache below checked cached
touch settings single
RUNTIME=agentvm-mixed agent "$BUSYBOX" -v "$PWD/out:/workspace/out" -v "$PWD/cache:/cache" \
    -v "$PWD/below:/cache/below" -v "$PWD/checked:/cache/checked" -v "$PWD/cached:/cached" \
    -v "$PWD/settings:/settings" -v "$PWD/single:/single:ro"
inside 'for file in a out/b /cache/c /cache/below/d /cache/checked/e /cached/f /settings; do echo 1 >$file; done
    echo "192.0.2.9 other" >>/etc/hosts'
find project out cache below checked cached settings -type f -size +0
changes

repository other
refused /single -v "$PWD/single:/single"
refused /history -v "$PWD/other/.git:/history"
