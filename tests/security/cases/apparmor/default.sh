# Each jailed process of a sandbox is under the engine's profile, also after a rewind, and root's commands can signal them.
profiles() {
    pgrep --ns "$(inspect "$c" .State.Pid)" --nslist pid | sed 's|.*|/proc/&/attr/apparmor/current|' | xargs cat |
        sed -E 's/^(docker-default|containers-default-[0-9.]+) /default /' | uniq -c | xargs
}
c=$(idle --name "$TAG" --volume "$PWD:/work" "$BUSYBOX")
profiles
engine exec "$c" sh -c 'echo kept >/work/file'
quiet agentvm snapshot "$TAG" before
engine exec "$c" rm /work/file
quiet agentvm rewind "$TAG" before
engine exec "$c" cat /work/file
await prints '4 default (enforce)' profiles

# That profile accepts no signal from one named agentvm.
agentvm events "$TAG" >/dev/null &
await test "/proc/$!/exe" -ef "$(command -v agentvm)"
await prints unconfined cat "/proc/$!/attr/apparmor/current"
kill $!
quiet engine kill "$c"
engine wait "$c"
