# shellcheck shell=bash disable=SC2154,SC2034
# The part of `run` that boots the AMD lab: QEMU, with a virtiofsd for each shared folder.

# serve TAG DIR CACHING: starts a file server, and adds its device to `devices`.
serve() {
    setpriv --pdeathsig KILL "$host"/virtiofsd/ld-* --library-path "$host/virtiofsd" "$host/virtiofsd/virtiofsd" \
        --socket-path "$scratch/$1" --shared-dir "$2" --cache "$3" --sandbox none --seccomp none --xattr \
        --rlimit-nofile "$(ulimit -Hn)" --log-level error </dev/null &>>"$scratch/log" &
    until [[ -S $scratch/$1 ]]; do
        kill -0 $! 2>/dev/null || die "cannot share $2: $(tail -n 3 "$scratch/log")"
        sleep 0.02
    done
    devices+=(-chardev "socket,id=$1,path=$scratch/$1" -device "vhost-user-fs-pci,chardev=$1,tag=$1")
}

serve_shares() {
    local index caching
    serve job "$job" never
    for index in "${!shares[@]}"; do
        # Programs start from the checkout, and must stay in the lab's page cache between starts.
        caching=auto
        [[ ${shares[index]} != "$CHECKOUT" && ${shares[index]} != "$CACHE" ]] || caching=always
        serve "share$index" "${shares[index]}" $caching
    done
}

# Only the audit subsystem logs what a security module denies.
module_arguments() {
    if [[ $module ]]; then echo "security=$module audit=1"; else echo apparmor=0 audit=0; fi
}

kernel_arguments() {
    # The emulated TSC is this machine's, and calibrating it fails when this machine is busy.
    awk '/^bogomips/ { printf "tsc_early_khz=%d ", $3 * 500; exit }' /proc/cpuinfo
    # QEMU does not see virtiofsd's writes, and would run stale code from pages that were not cleared.
    echo tsc=reliable no_timer_check nowatchdog mitigations=off init_on_alloc=1 cryptomgr.notests \
        "$(module_arguments)" console=ttyS0 quiet panic=-1 \
        root=/dev/nvme0n1 rootwait rw rootflags=noinit_itable,nobarrier nvme_core.io_timeout=600 \
        'init=/usr/bin/busybox -- sh -c "mount -t virtiofs job /mnt && exec /mnt/init"'
}

# Sets `core` to one that no other lab holds, if there is one. The lock lasts as long as this script.
choose_core() {
    local lock
    for core in $(python3 -c 'import os; print(*os.sched_getaffinity(0))'); do
        exec {lock}>"$CACHE/lab-core-$core.lock"
        ! flock --nonblock $lock || return 0
        exec {lock}>&-
    done
}

# It has no network device, and its disk's changes go to a file that QEMU has already unlinked.
# Five-level paging would make each emulated page walk longer, and "fast strings" copy by the byte.
# All of QEMU keeps to one core: with its threads in parallel, the lab's own kernel hangs or panics
# within minutes of running nested guests.
boot() {
    local devices=() memory=${memory:-6G} cpus=${cpus:-1}
    serve_shares
    choose_core
    TMPDIR=$scratch setpriv --pdeathsig KILL taskset --cpu-list "$core" \
        qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot \
        -machine q35,memory-backend=ram,smm=off,sata=off,smbus=off,i8042=off,vmport=off \
        -accel tcg,thread=multi -cpu max,la57=off,erms=off,fsrm=off -smp "$cpus" \
        -m "$memory" -object "memory-backend-memfd,id=ram,size=$memory,share=on" \
        -kernel "$host/vmlinux" -append "$(kernel_arguments)" -serial "file:$scratch/console" \
        -drive "if=none,id=root,format=raw,snapshot=on,file=$host/root.ext4" -device nvme,drive=root,serial=lab \
        -drive "if=virtio,format=raw,readonly=on,file=$images_disk" \
        "${devices[@]}" </dev/null &>>"$scratch/log" &
    emulator=$!
}
