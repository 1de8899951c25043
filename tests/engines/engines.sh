# shellcheck shell=bash disable=SC2154
# The part of with-engine that configures and starts each engine. /etc and /run are private by now,
# so the engines and their clients use their default paths there.

daemons=()

# For a job in the background, whose id must be the daemon's.
as_daemon() { if [[ $rootless ]]; then as_user "$@"; else exec "$@"; fi; }

# daemon SOCKET COMMAND...: starts it, and waits for its socket.
daemon() {
    local log=$scratch/$2.log
    as_daemon env --default-signal=INT,QUIT setsid "${@:2}" </dev/null &>"$log" &
    daemons=($! "${daemons[@]}")
    until [[ -S $1 ]]; do
        kill -0 $! 2>/dev/null || die "$2 did not start: $(tail -n 5 "$log")"
        sleep 0.1
    done
}

# Importing takes minutes in the lab. This unpacks the store's index, and links the layers into it.
load_images() {
    local image layer
    mkdir -p "$ENGINE_STORE"
    [[ $bare ]] || tar -C "$ENGINE_STORE" -xf "$AGENTVM_TEST_IMAGES/$kind.tar"
    [[ ! $rootless ]] || chown -hR "$TESTER_ID:$TESTER_ID" "$scratch/home"
    [[ ! $bare ]] || return 0
    while read -r image layer; do
        rmdir "$ENGINE_STORE/$layer"
        ln -s "$AGENTVM_TEST_IMAGES/${rootless:+rootless/}$image" "$ENGINE_STORE/$layer"
    done <"$AGENTVM_TEST_IMAGES/$kind.layers"
}

cgroup_driver() { [[ $systemd ]] && echo systemd || echo cgroupfs; }

# for_profiles TEXT: prints it once for each profile, whose name stands for NAME.
for_profiles() {
    local profile
    for profile in "${profiles[@]}"; do printf %s "${1//NAME/$profile}"; done
}

run_containerd() {
    cat >"$scratch/containerd.toml" <<END
version = 2
root = "$scratch/containerd"
disabled_plugins = [
  "io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs",
]
END
    daemon /run/containerd/containerd.sock containerd --config "$scratch/containerd.toml"
}

# `agentvm setup` would register with these, and `doctor` would run them, on the machine's own files.
hide_other_engines() {
    local others=(crio nerdctl) program
    [[ $kind == podman || $kind == none ]] || others+=(podman)
    for program in $(type -aP "${others[@]}"); do mount --bind /dev/null "$program"; done
}

start_none() { unset ENGINE; }

start_containerd() {
    export ENGINE=ctr
    unset "${!CONTAINERD_@}"
    run_containerd
    [[ $bare ]] || ctr images import "$AGENTVM_TEST_IMAGES/busybox.oci.tar" >/dev/null
}

start_docker() {
    unset "${!DOCKER_@}"
    export ENGINE=docker ENGINE_STORE=$scratch/docker DOCKER_CONFIG=$scratch/docker-client
    local file=/etc/docker/daemon.json socket=/run/docker.sock containerd=/run/containerd/containerd.sock
    [[ ! $user$rootless ]] || unset DOCKER_CONFIG
    if [[ $rootless ]]; then
        ENGINE_STORE=$scratch/home/.local/share/docker
        file=$scratch/home/.config/docker/daemon.json socket=/run/user/$TESTER_ID/docker.sock containerd=
        export DOCKER_HOST=unix://$socket
    fi
    if [[ $newer ]]; then
        mkdir -p "${DOCKER_CONFIG:-$scratch/home/.docker}"
        ln -s "$newer/cli-plugins" "${DOCKER_CONFIG:-$scratch/home/.docker}"
    elif [[ -x /usr/bin/docker ]]; then
        # The client that was packaged with the daemon, whatever else is on the PATH.
        ln -s /usr/bin/docker "$scratch/bin/"
    fi
    ln -s "$CHECKOUT/tests/engines/restart-docker" "$scratch/bin/"
    install -D -m 644 /dev/stdin "$file" <<END
{
  "containerd": "$containerd",
  "data-root": "$ENGINE_STORE",
  "exec-opts": [$([[ $rootless ]] || echo "\"native.cgroupdriver=$(cgroup_driver)\"")],
  "runtimes": {"agentvm": {"path": "$binary"}$(for_profiles ",
    \"agentvm-NAME\": {\"path\": \"$binary\", \"runtimeArgs\": [\"--profile\", \"NAME\"]}")},
  "storage-driver": "overlay2"
}
END
    load_images
    if [[ $rootless ]]; then
        ln -s /usr/share/docker.io/contrib/dockerd-rootless.sh "$scratch/bin/"
        daemon "$socket" dockerd-rootless.sh
    else
        run_containerd
        daemon "$socket" dockerd
    fi
    # The socket is there early; the first answer comes when the daemon is ready.
    curl --silent --fail --max-time 600 --unix-socket "$socket" http://localhost/_ping >/dev/null ||
        die "dockerd did not start: $(tail -n 5 "$scratch"/dockerd*.log)"
}

start_podman() {
    unset "${!CONTAINERS_@}" "${!CONTAINER_@}"
    export ENGINE=podman ENGINE_STORE=$scratch/containers/storage PODMAN_IGNORE_CGROUPSV1_WARNING=1
    if [[ $rootless ]]; then
        ENGINE_STORE=$scratch/home/.local/share/containers/storage
    else
        # Podman keeps a cache here wherever its store is.
        mkdir "$scratch/containers"
        mount --mkdir --bind "$scratch/containers" /var/lib/containers
    fi
    load_images
    cat >/etc/containers/storage.conf <<END
[storage]
driver = "overlay"
graphroot = "$scratch/containers/storage"
runroot = "/run/containers/storage"
END
    # Podman's default limits are more than a host without CAP_SYS_RESOURCE can grant.
    cat >/etc/containers/containers.conf <<END
[containers]
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=4096:4096"]
log_driver = "k8s-file"
[network]
network_backend = "netavark"
[engine]
cgroup_manager = "$(cgroup_driver)"
events_logger = "file"
lock_type = "file"
runtime = "runc"
runtime_supports_json = [$(for_profiles '"agentvm-NAME", ')"agentvm", "crun", "runc"]
runtime_supports_nocgroup = [$(for_profiles '"agentvm-NAME", ')"agentvm", "crun"]
[engine.runtimes]
agentvm = ["$binary"]
$(for_profiles "agentvm-NAME = [\"$scratch/bin/agentvm-NAME\"]"$'\n')
END
    [[ ! $newer ]] || sed -i -f - /etc/containers/containers.conf <<END
/^\[network\]/a default_rootless_network_cmd = "slirp4netns"\\nfirewall_driver = "iptables"
/^\[engine\]/a conmon_path = ["$newer/bin/conmon"]\\nhelper_binaries_dir = ["$newer/podman", "/usr/bin"]
/^\[engine.runtimes\]/a runc = ["$newer/bin/runc"]
END
}

# Needed only with --systemd; otherwise the end of the PID namespace does it.
stop_engine() {
    [[ $systemd ]] || return 0
    local pid pause=/run/user/$TESTER_ID/libpod/tmp/pause.pid
    case $kind in
    docker) docker ps --all --quiet | xargs -r docker rm --force ;;
    podman) as_user podman rm --all --force --time 0 ;;
    containerd) ctr tasks list --quiet | xargs -r ctr tasks delete --force ;;
    esac >/dev/null || true
    [[ ! $rootless || ! -e $pause ]] || kill -KILL "$(<"$pause")" || true
    for pid in "${daemons[@]}"; do
        kill "$pid" && wait "$pid"
    done || true
}
