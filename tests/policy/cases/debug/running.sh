# Each topic of a running sandbox reaches `agentvm debug`, with no secret and no file's contents.
. "${0%/*}/../../lib.sh"
. "${0%/*}/../../../manual/blocks.sh"
mkdir work
c=$(idle --name "$TAG" --memory 256m --cap-add SYSLOG --device /dev/kmsg -v "$PWD/work:/work" "$DEV")
other=$(idle --name "$TAG-other" --memory 256m "$BUSYBOX")
agentvm debug "$TAG" --level trace >all 2>said &
reader=$!
await grep 'The log is on' said
status agentvm debug "$TAG" 2>&1 | sed "s/$TAG/NAME/"

engine exec "$other" touch /of-the-other
inside "$c" <<'END'
cat /work/missing 2>/dev/null
mkdir /work/folder
echo private-contents >/work/a
ln -s private-target /work/link
mv /work/a /work/folder/b
rmdir /work/folder 2>/dev/null
touch "/work/$(printf 'odd\033[2J\nname')"
curl -sS -H "x-api-key: $API_KEY" 'https://api.example.com/check?private-query'
curl -sS -o /dev/null -H "x-api-key: $API_KEY" https://api.example.com/echo
fails evil.test curl -f http://evil.test/
echo from the guest >/dev/kmsg
echo '<2>serious' >/dev/kmsg
END
echo host >work/by-the-host
quiet engine pause "$c"
quiet engine unpause "$c"

# shows TOPIC PATTERN: waits for such a line, and prints the part that matches.
shows() {
    await grep -E "^[^ ]+ $1 +.*$2" all
    echo "$1: $(grep -E "^[^ ]+ $1 " all | grep -m 1 -oE "$2")"
}
shows files 'mkdir /work/folder: ok'
shows files 'lookup /work/missing: ENOENT'
shows files 'write /work/a \(17 bytes at 0\): ok'
shows files 'rename /work/a to /work/folder/b: ok'
shows files 'rmdir /work/folder: ENOTEMPTY'
shows files 'create /work/odd.*'
shows files 'the host changed /work/by-the-host'
shows network 'api.example.com answered 200'
shows network 'evil\.test'
shows devices 'machine: Pause'
shows monitor 'guest: quiesced'
shows kernel 'Linux version'
shows kernel 'from the guest'
shows kernel 'console: .*serious' | sed 's/\[.*\] //'
grep -F -e "$KEY" -e private- -e of-the-other all || echo "no secret, contents or other sandbox"
grep -vE '^[0-9T:.-]+Z (files|network|devices|monitor|kernel) [[:print:]]*$' all || echo "every line is ours"

# An interrupted reader leaves nothing, and the next one gets only what it asks for.
kill "$reader"
status wait "$reader"
ls -A /run/agentvm-debug
command=$(shown docs/debugging.md '^agentvm debug box files')
# shellcheck disable=SC2086
${command/box/$TAG} >some 2>said-again &
reader=$!
await grep 'The log is on' said-again
inside "$c" <<<'echo more >>/work/folder/b; touch /work/last'
await grep /work/last some
cut -d ' ' -f 2 some | sort -u
grep ' write ' some || echo "no writes at the debug level"
quiet engine kill "$c"
status wait "$reader"
status agentvm debug "$TAG-other" fils 2>&1
