# The page on undo shows what its commands really print.
# shellcheck source=tests/manual/lib.sh
. "$MANUAL/tests/manual/lib.sh"
open_page docs/undo.md
mkdir src
seq 2 >src/main.c
quiet idle --name box --volume "$PWD:/workspace" "$BUSYBOX"
follow 'agentvm rewind'
follow 'agentvm fork'
quiet engine rm --force box other
close_page
