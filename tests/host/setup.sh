# shellcheck shell=bash
# What the cases of setup and doctor share. They rewrite the engines' files, so they run one at a
# time and only in with-engine's private /etc, and those files are put back afterwards.
grep -q '^overlay /etc .*agentvm-engine' /proc/self/mounts
changed=(etc/{agentvm,containerd,containers,docker,systemd/system})
tar -C / --ignore-failed-read -cf ../etc.tar "${changed[@]}" 2>/dev/null

put_back() {
    rm -rf "${changed[@]/#//}"
    tar -C / -xf "$saved"
    [[ $KIND != docker ]] || restart-docker
}
saved=$(realpath ../etc.tar)
trap put_back EXIT

# kernels: copies its input, with GUEST for a guest's release and HOST for the host's.
kernels() { sed -E -e 's/[0-9]+\.[0-9]+\.[0-9]+-agentvm\b/GUEST/' -e "s/^$(uname -r | sed 's/[.+]/\\&/g')$/HOST/"; }

# kernel_of [OPTION...]: which kernel a container gets.
kernel_of() { engine run --rm --pull never "$@" "$BUSYBOX" uname -r | kernels; }

# checks: what doctor says of the engine under test, and its status.
checks() {
    local others=ctr
    [[ $KIND == docker ]] || others+='|docker'
    status agentvm doctor | grep -E "^(status|(ok|note|FAIL) +($KIND|isolation) )" |
        grep -Ev "isolation +($others) run" | kernels
}
