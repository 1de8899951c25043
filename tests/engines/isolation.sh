# shellcheck shell=bash disable=SC2154
# The part of with-engine that keeps an engine away from the machine: its own network, mounts, /etc,
# /run, processes and cgroups. systemd must see the processes that it manages, so with --systemd
# the last two are the machine's.

# Lines of "MOUNT-POINT TYPE OPTIONS".
cgroup_mounts() { awk '$3 ~ /^cgroup2?$/ && $2 ~ "^/sys/fs/cgroup" { print $2, $3, $4 }' /proc/self/mounts; }

make_cgroups() {
    local mount type cgroup
    while read -r mount type _; do
        cgroup=$mount/${scratch##*/}
        [[ $type == cgroup ]] || delegate_controllers "$mount"
        mkdir "$cgroup"
        cgroups+=("$cgroup")
        if [[ $type == cgroup && -e $cgroup/cpuset.cpus ]]; then
            cat "$mount/cpuset.cpus" >"$cgroup/cpuset.cpus"
            cat "$mount/cpuset.mems" >"$cgroup/cpuset.mems"
        fi
    done < <(cgroup_mounts)
}

delegate_controllers() {
    local controller
    for controller in $(<"$1/cgroup.controllers"); do
        [[ ! $controller =~ ^(cpu|cpuset|io|memory|pids)$ ]] || echo "+$controller" >"$1/cgroup.subtree_control"
    done
}

# run_isolated COMMAND...: in the background, so that a signal reaches our traps at once.
run_isolated() {
    local namespaces=(--mount --net --ipc --uts)
    cgroups=()
    [[ ! $systemd || ! $rootless ]] || systemctl start "user@$TESTER_ID"
    if [[ ! $systemd ]]; then
        namespaces+=(--pid --kill-child --mount-proc)
        make_cgroups
        # Only the child of unshare enters the cgroups: it must be able to empty them again.
        set -- sh -ec 'for cgroup in $0; do echo 0 >"$cgroup/cgroup.procs"; done; exec unshare --cgroup "$@"' \
            "${cgroups[*]}" "$@"
    fi
    env --default-signal=INT,QUIT setpriv --pdeathsig "$(stop_signal)" unshare "${namespaces[@]}" "$@" <&0 &
    isolated=$!
    local status=0
    wait $isolated || status=$?
    isolated=
    return $status
}

# A PID namespace ends whole. Without one, the inside must stop the engine.
stop_signal() { [[ $systemd ]] && echo TERM || echo KILL; }

# A process that the version 1 freezer holds does not die, and would keep the namespace alive.
thaw_cgroups() {
    [[ ! $systemd && -d /sys/fs/cgroup/freezer/${1-} ]] || return 0
    find "/sys/fs/cgroup/freezer/${1-}" -name freezer.state -exec sh -c 'echo THAWED | tee "$@"' - {} + &>/dev/null || true
}

remove_isolation() {
    local cgroup tries=100
    if [[ ${isolated-} ]]; then
        kill -s "$(stop_signal)" "$isolated"
        wait "$isolated" || true
        thaw_cgroups "${scratch##*/}"
    fi 2>/dev/null
    for cgroup in "${cgroups[@]}"; do
        until find "$cgroup" -depth -type d -delete 2>/dev/null; do
            ((tries-- > 0)) || { echo "with-engine: could not remove $cgroup" >&2 && break; }
            sleep 0.1
        done
    done
}

# Mounts each hierarchy again, so that its root is the cgroup namespace's. A hybrid host's unified
# hierarchy is left out: it has no controllers, and crun refuses to run beside it.
remount_cgroups() {
    local mounts mount type options controller
    mounts=$(cgroup_mounts)
    umount --lazy /sys/fs/cgroup
    if [[ $mounts == '/sys/fs/cgroup cgroup2 '* ]]; then
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        # A cgroup that hands out controllers may hold no process.
        mkdir /sys/fs/cgroup/init
        echo 0 >/sys/fs/cgroup/init/cgroup.procs
        delegate_controllers /sys/fs/cgroup
        return
    fi
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r mount type options; do
        [[ $type == cgroup ]] || continue
        mount --mkdir -t cgroup -o "${options/,release_agent=*([^,])/}" cgroup "$mount"
        [[ $mount == *,* ]] || continue
        for controller in $(tr , ' ' <<<"${mount##*/}"); do ln -s "$mount" "/sys/fs/cgroup/$controller"; done
    done <<<"$mounts"
}

private_run() {
    local shared
    mount --mkdir -t tmpfs -o mode=755 tmpfs "$scratch/run"
    for shared in ${systemd:+systemd dbus user}; do
        mount --mkdir --rbind "/run/$shared" "$scratch/run/$shared"
    done
    mount --no-mtab --move "$scratch/run" /run
}

private_etc() {
    mkdir "$scratch"/etc{,.work}
    mount -t overlay -o "lowerdir=/etc,upperdir=$scratch/etc,workdir=$scratch/etc.work" overlay /etc
    rm -rf /etc/{hosts,resolv.conf,docker,containers/{containers,storage,libpod}.conf*}
    rm -f /etc/systemd/system/docker.service.d/agentvm.conf
    printf '%s\n' "127.0.0.1 localhost $HOSTNAME" '::1 localhost' >/etc/hosts
    echo 'nameserver 192.0.2.53' >/etc/resolv.conf
}

# reveal DIR...: lets every user reach each DIR, by covering any closed folder above it.
reveal() {
    local dir above descriptor
    local -A opened
    for dir; do
        exec {descriptor}<"$dir"
        opened[$dir]=$descriptor
    done
    for dir; do
        above=$dir
        while above=${above%/*} && [[ $above ]]; do
            [[ ! -d $above || $(stat -c %A "$above") == *[xt] ]] || mount -t tmpfs -o mode=755 tmpfs "$above"
        done
    done
    for dir; do
        descriptor=${opened[$dir]}
        [[ -e $dir ]] || mount --mkdir --no-canonicalize --rbind "/proc/self/fd/$descriptor" "$dir"
        exec {descriptor}<&-
    done
    cd "$PWD" || exit
}

admit_tester() {
    add_tester
    install -d -o "$TESTER_ID" -g "$TESTER_ID" -m 700 "$scratch/home" "/run/user/$TESTER_ID"
    reveal "$CHECKOUT" "$CACHE" "$PWD"
}

# Rootless networks need the mode that udev would give this device.
open_tun() {
    mknod -m 666 /run/tun c 10 200
    mount --bind /run/tun /dev/net/tun
}

# Lets the tester use Docker's socket, and sudo with no password. As on a real host, sudo resets
# the environment, and its PATH has agentvm and the engine's client.
trust_tester() {
    getent group docker >/dev/null || echo "docker:x:$((TESTER_ID + 1)):" >>/etc/group
    gpasswd --add "$TESTER" docker >/dev/null
    usermod --home "$scratch/home" "$TESTER"
    install -m 440 /dev/stdin /etc/sudoers <<END
Defaults env_reset, use_pty, !syslog, secure_path="$scratch/bin:/usr/sbin:/usr/bin:/sbin:/bin"
root ALL=(ALL:ALL) ALL
$TESTER ALL=(ALL:ALL) NOPASSWD: ALL
END
}

furnish_isolation() {
    [[ $systemd ]] || remount_cgroups
    private_run
    private_etc
    ip link set lo up
    unset XDG_{RUNTIME_DIR,CONFIG_HOME,DATA_HOME} DBUS_SESSION_BUS_ADDRESS {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
    [[ ! $rootless$user ]] || admit_tester
    [[ ! $rootless ]] || open_tun
    [[ ! $user ]] || trust_tester
    [[ $bare ]] || mount --bind -o ro "$AGENTVM_TEST_IMAGES" "$AGENTVM_TEST_IMAGES"
    # As on a host with systemd. The peers are new, so nothing reaches the machine's own mounts.
    mount --make-rshared /
}

as_user() {
    if [[ $rootless$user ]]; then as_tester "$scratch/home" "$@"; else "$@"; fi
}
