# --next logs a start that fails, and a log goes on through a rewind and past a reader that is stuck.
. "${0%/*}/../../lib.sh"
. "${0%/*}/../../../manual/blocks.sh"
under closed
(type_in docs/debugging.md '^agentvm debug --next') 2>said &
await grep Waiting said
status run --memory 256m "$BUSYBOX" /no-such-program 2>/dev/null
status wait $!
grep -m 1 -o 'lookup /no-such-program: ENOENT' start.log
grep -m 1 -o 'machine: the guest is running' start.log
grep -m 1 -o 'failed in the guest' start.log

agentvm debug --next files devices >log 2>said-again &
reader=$!
await grep Waiting said-again
c=$(idle --name "$TAG" --memory 256m "$BUSYBOX")
quiet agentvm snapshot "$TAG"
quiet agentvm rewind "$TAG"
engine exec "$c" mkdir /after-the-rewind
await grep 'mkdir /after-the-rewind: ok' log
grep -c 'machine: the guest is running' log

kill -STOP "$reader"
engine exec "$c" sh -c 'seq 6000 | sed s,^,/missing-, | xargs ls 2>/dev/null; echo the guest was not held up'
kill -CONT "$reader"
await grep 'over 1000 lines in this second' log
reports_loss() { engine exec "$c" sh -c 'ls /later-$$' || grep 'lines were lost' log; }
await reports_loss

# A reader that is killed harms neither the sandbox nor the next reader.
kill -KILL "$reader"
wait "$reader" 2>/dev/null || true
engine exec "$c" mkdir /unheard
agentvm debug "$TAG" monitor >last 2>said-last &
await grep 'The log is on' said-last
quiet engine kill "$c"
status wait $!
grep -o 'the container ended with code 137' last
ls -A /run/agentvm-debug
