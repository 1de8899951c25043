# shellcheck shell=bash disable=SC2034
# What the project's scripts share: where things are, and the cache outside the checkout.

CHECKOUT=$(realpath "${BASH_SOURCE[0]%/*}/..")
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/agentvm

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# choose_arch ARCH: what is built and tested from here on, as uname names it. Sets that, Debian's name for it, QEMU's
# package, the folder of cargo's release build, and whether this machine has another architecture.
choose_arch() {
    case $1 in
    x86_64) DEBIAN_ARCH=amd64 QEMU_PACKAGE=qemu-system-x86 ;;
    aarch64) DEBIAN_ARCH=arm64 QEMU_PACKAGE=qemu-system-arm ;;
    *) die "agentvm is for x86_64 and aarch64, and not for $1" ;;
    esac
    TARGET_ARCH=$1 IS_CROSS='' RELEASE_DIR=$CHECKOUT/target/release
    [[ $1 == "$HOSTTYPE" ]] || IS_CROSS=1 RELEASE_DIR=$CHECKOUT/target/cross/$1-unknown-linux-gnu/release
}
choose_arch "${AGENTVM_ARCH:-$HOSTTYPE}"

# digest [FILE...]: a short hash of the files, or of standard input.
digest() { cat "$@" | sha256sum | cut -c1-16; }

# cached NAME KEY BUILD: prints the path of the cache entry NAME-KEY. If there is none, `BUILD DIR`
# fills it first, under a lock, so that callers who arrive together build it once.
cached() {
    local entry=$CACHE/$1-$2
    if [[ ! -e $entry/complete ]]; then
        mkdir -p "$CACHE"
        (
            set -e
            flock 9
            [[ ! -e $entry/complete ]] || exit 0
            echo "Building $entry" >&2
            umask 022
            rm -rf --one-file-system "$entry"
            mkdir "$entry"
            "$3" "$entry" >&2 </dev/null 9>&-
            touch "$entry/complete"
        ) 9>"$CACHE/$1.lock"
        [[ -e $entry/complete ]] || die "could not build $entry"
    fi
    echo "$entry"
}

# The oldest Rust that builds agentvm, and whether the rustc on the PATH is at least that.
oldest_rust() { sed -n 's/^rust-version = "\(.*\)"$/\1/p' "$CHECKOUT/Cargo.toml"; }
rust_is_recent() {
    local found
    found=$(rustc --version 2>/dev/null) &&
        printf '%s\n' "$(oldest_rust)" "$(cut -d' ' -f2 <<<"$found")" | sort --check=quiet --version-sort
}

# On x86-64, a /dev/kvm that opens is no proof: without vmx or svm it cannot run a stock kernel.
has_hardware_kvm() { [[ -e /dev/kvm ]] && { [[ $HOSTTYPE == aarch64 ]] || grep -qwE -m1 'vmx|svm' /proc/cpuinfo; }; }

# The Debian mirror that apt uses here.
debian_mirror() {
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Component: main' | sed -n 1p | grep . ||
        die "apt knows no Debian mirror; run apt-get update"
}

# The proxy that apt uses here, if any.
debian_proxy() {
    local proxy=${http_proxy-}
    eval "$(apt-config shell proxy Acquire::http::Proxy)"
    echo "$proxy"
}

# debian_apt SUITE ARG...: apt-get for another release of Debian, or for another architecture. It keeps its state in the
# working directory, and leaves the system's alone.
debian_apt() {
    local apt=(apt-get -qq -o APT::Sandbox::User=root -o Dir::Etc::SourceList=/dev/null
        -o "Dir::Etc::SourceParts=$PWD/$1/sources" -o "Dir::State::Lists=$PWD/$1/lists" -o "Dir::Cache=$PWD/$1"
        -o "APT::Architecture=$DEBIAN_ARCH" -o "APT::Architectures=$DEBIAN_ARCH")
    if [[ ! -d $1 ]]; then
        mkdir -p "$1"/{sources,lists/partial,archives/partial}
        printf "%s [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(debian_mirror) $1 main\n" deb deb-src \
            >"$1/sources/debian.list"
        "${apt[@]}" update
    fi
    "${apt[@]}" "${@:2}"
}

# debian_source SUITE PACKAGE DIR: unpacks the upstream source of a Debian package.
debian_source() {
    mkdir -p "$3"
    debian_apt "$1" source --download-only --tar-only "$2"
    tar -C "$3" --strip-components=1 -xf "$2"_*.orig.tar.*
}

# The ordinary user of rootless tests. It exists only in the lab and under with-engine.
TESTER=tester TESTER_ID=47000 TESTER_SUBIDS=4700000

# Adds that user to /etc, which the caller has made private.
add_tester() {
    ! grep -q "^$TESTER:" /etc/passwd || return 0
    echo "$TESTER:x:$TESTER_ID:$TESTER_ID::/home/$TESTER:/bin/bash" >>/etc/passwd
    echo "$TESTER:*:1::::::" >>/etc/shadow
    echo "$TESTER:x:$TESTER_ID:" >>/etc/group
    echo "$TESTER:$TESTER_SUBIDS:65536" | tee -a /etc/subuid >>/etc/subgid
}

# as_tester HOME COMMAND...: in its own groups and that of /dev/kvm, as a user of KVM would be.
as_tester() {
    local groups
    groups=--groups=$(id -G $TESTER | tr ' ' ,)
    ! has_hardware_kvm || groups+=,$(stat -c %g /dev/kvm)
    HOME=$1 USER=$TESTER LOGNAME=$TESTER XDG_RUNTIME_DIR=/run/user/$TESTER_ID \
        env -u XDG_CACHE_HOME setpriv --reuid=$TESTER_ID --regid=$TESTER_ID "$groups" "${@:2}"
}

guest_kernel() {
    if [[ ${AGENTVM_TEST_KERNEL-} ]]; then
        echo "$AGENTVM_TEST_KERNEL"
    else
        AGENTVM_ARCH=$TARGET_ARCH "$CHECKOUT/kernel-config/build" "$CACHE/kernel${IS_CROSS:+-$TARGET_ARCH}"
    fi
}

# test_config [TEMPLATES [CACHE-DIR]]: prints a configuration for this host.
test_config() {
    local backend=emulator kernel
    ! has_hardware_kvm || backend=${AGENTVM_TEST_BACKEND:-kvm}
    kernel=$(guest_kernel) || exit
    printf '%s\n' "version = 1" "backend = \"$backend\"" "kernel = \"$kernel\"" \
        "cache_dir = \"${2:-${AGENTVM_TEST_CACHE:-$CACHE/runtime}}\"" "templates = ${1:-true}"
}
