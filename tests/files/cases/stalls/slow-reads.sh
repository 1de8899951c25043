# Eight reads wait on the host at once, and a call that the host interrupts is repeated there.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
slow_fs
run --cpuset-cpus 0 -v "$PWD/slow:/slow" "$BUSYBOX" sh -c '
    for number in 0 1 2 3 4 5 6 7; do cat /slow/together-$number >/dev/shm/$number & done
    wait
    cat /dev/shm/*
    cat /slow/interrupted'
