# shellcheck shell=bash disable=SC2154,SC2034
# Starts QEMU with an emulated CPU that can itself run VMs, and a virtiofsd for each shared folder.

# Debian 12 has no virtiofsd, so this is Debian 13's, with its own libraries.
build_server() (
    local package
    choose_arch "$HOSTTYPE"
    cd "$1" || exit
    debian_apt trixie -o Dir::State::status=/dev/null install --download-only --no-install-recommends virtiofsd
    for package in trixie/archives/*.deb; do dpkg -x "$package" root; done
    cp --dereference root/usr/libexec/virtiofsd root/usr/lib/*-linux-gnu/{ld-linux*,lib{c,m,gcc_s,cap-ng,seccomp}.so.?} .
    rm -r trixie root
)

# serve TAG DIR CACHING: starts a file server, and adds its device to `devices`.
serve() {
    local server
    server=$(cached virtiofsd trixie build_server)
    setpriv --pdeathsig KILL "$server"/ld-* --library-path "$server" "$server/virtiofsd" \
        --socket-path "$scratch/$1" --shared-dir "$2" --cache "$3" --sandbox none --seccomp none --xattr \
        --rlimit-nofile "$(ulimit -Hn)" --log-level error </dev/null &>>"$scratch/log" &
    until [[ -S $scratch/$1 ]]; do
        kill -0 $! 2>/dev/null || die "cannot share $2: $(tail -n 3 "$scratch/log")"
        sleep 0.02
    done
    devices+=(-chardev "socket,id=$1,path=$scratch/$1" -device "vhost-user-fs-pci,chardev=$1,tag=$1")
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

# start_qemu ARGUMENT...: starts the machine for $TARGET_ARCH with `devices`, and sets `emulator` to its process id.
# It has no network device. All of QEMU keeps to one core: with its threads in parallel, the lab's own kernel hangs or
# panics within minutes of running nested guests.
start_qemu() {
    local memory=${memory:-6G} machine
    case $TARGET_ARCH in
    # Five-level paging would make each emulated page walk longer, and "fast strings" copy by the byte.
    x86_64) machine=(-machine 'q35,smm=off,sata=off,smbus=off,i8042=off,vmport=off' -cpu "${AGENTVM_LAB_CPU:-max},la57=off,erms=off,fsrm=off") ;;
    aarch64) machine=(-machine 'virt,virtualization=on,gic-version=3' -cpu "${AGENTVM_LAB_CPU:-neoverse-n1}") ;;
    esac
    choose_core
    TMPDIR=$scratch setpriv --pdeathsig KILL taskset --cpu-list "$core" \
        "qemu-system-$TARGET_ARCH" -nodefaults -no-user-config -display none -no-reboot \
        "${machine[@]}" -accel tcg,thread=multi -smp "${cpus:-1}" -serial "file:$scratch/console" \
        -m "$memory" -object "memory-backend-memfd,id=ram,size=$memory,share=on" -machine memory-backend=ram \
        "${devices[@]}" "$@" </dev/null &>>"$scratch/log" &
    emulator=$!
}

# The kernel's arguments for that machine.
machine_arguments() {
    case $TARGET_ARCH in
    # The emulated TSC is this machine's, and calibrating it fails when this machine is busy.
    x86_64) awk '/^bogomips/ { printf "tsc_early_khz=%d tsc=reliable no_timer_check console=ttyS0 ", $3 * 500; exit }' /proc/cpuinfo ;;
    aarch64) printf 'console=ttyAMA0 ' ;;
    esac
    # QEMU does not see virtiofsd's writes, and would run stale code from pages that were not cleared.
    echo nowatchdog mitigations=off init_on_alloc=1 cryptomgr.notests quiet panic=-1
}

build_kernel() { AGENTVM_ARCH=$TARGET_ARCH "$here/make-kernel" "$1"; }
lab_kernel() { cached "lab-kernel-$TARGET_ARCH" "$(digest "$here/make-kernel")" build_kernel; }
