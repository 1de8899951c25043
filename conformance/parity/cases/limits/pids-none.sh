# --pids-limit 0 and -1 both mean no limit, and an update of something else leaves a limit as it is.
fork='sleep 0 & sleep 0 & wait; echo forked'
for limit in 0 -1; do
    run --pids-limit $limit "$BUSYBOX" sh -c "$fork"
done
c=$(idle --pids-limit 30 "$BUSYBOX")
limit() { engine exec "$c" sh -c 'cat /sys/fs/cgroup/pids.max 2>/dev/null || cat /sys/fs/cgroup/pids/pids.max'; }
quiet engine update --cpu-shares 512 "$c"
limit
