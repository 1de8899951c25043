# On a terminal, approve asks each question in turn, and takes no answer that was typed before it.
. "${0%/*}/../../ask.sh"
c=$(idle --name "$TAG" "$DEV")
mkfifo keys
script --quiet --flush --return --command "agentvm approve $TAG" /dev/null <keys >screen &
exec 3>keys
await grep Waiting screen
echo always >&3
await grep always screen
for step in first:o second:n third:s fourth:a; do
    request "${step%:*}" "curl -sS http://${step%:*}.example.org/"
    await grep "wants ${step%:*}" screen
    echo "${step#*:}" >&3
    [[ $step == *:s ]] || result "${step%:*}"
done
agentvm approve | awk '{ print $3 }'
quiet engine kill "$c"
wait $!
tr -d '\r' <screen | sed "s/$TAG/NAME/"
under closed
status agentvm approve "$(idle --name "$TAG-closed" "$BUSYBOX" >/dev/null && echo "$TAG-closed")" 2>&1 | sed "s/$TAG/NAME/"
