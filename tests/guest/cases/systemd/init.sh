# systemd is PID 1 without privileges, runs a service under a limit, and shuts down when told to.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
if [[ $KIND == podman ]]; then
    options=(--systemd=always)
else
    options=(--tmpfs /run --tmpfs /run/lock --volume /sys/fs/cgroup:/sys/fs/cgroup --cgroupns=host
        --env container=docker --stop-signal RTMIN+3)
fi
c=$(start "${options[@]}" localhost/guest-tools /lib/systemd/systemd)
inside() { engine exec "$c" "$@"; }
await inside test -e /run/systemd/private
inside systemctl is-system-running --wait || inside systemctl --failed >&2
inside sh -c 'cat >/run/systemd/system/job.service <<END
[Service]
MemoryMax=50M
ExecStart=sh -c "echo hello; exec sleep 1000"
END
systemctl start job'
echo "service: $(inside cat /sys/fs/cgroup/system.slice/job.service/memory.max)"
await prints hello inside journalctl --output cat --identifier sh
echo logged: hello
engine stop --time $((30 * SLOW)) "$c" >/dev/null
echo "exit $(inspect "$c" .State.ExitCode)"
