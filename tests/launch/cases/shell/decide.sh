# On a terminal, launch ends by asking what to do with the edits.
# shellcheck source=tests/launch/lib.sh disable=SC2016
. "$LAUNCH_LIB"

ask() { answering "${@:2}" -- agentvm launch shell --image "$BUSYBOX" -- sh -c "$1"; }

echo "-- keep, after an answer that is none"
ask 'test -t 0 && echo one >a && echo two >b' 'later? ' 'yes' 'later? ' k
ls
echo "-- file by file"
NO_COLOR=1 answering 'later? ' r 'Accept a? [y,n,q] ' y 'Accept b? [y,n,q] ' n -- agentvm review shell-project | grep -E '^(Accept|accepted|status)'
ls
echo "-- discard"
ask true 'later? ' d
echo "-- accept"
ask 'test ! -e b && echo three >c; exit 3' 'later? ' accept
ls
echo "-- nothing to ask"
ask true
