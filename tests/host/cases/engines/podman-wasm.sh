# Podman only: an image that claims to be wasm cannot choose another runtime than the one that was asked for.
# shellcheck source=tests/host/setup.sh
. "${0%/*}/../../setup.sh"
# runc stands in for crun-wasm, which also runs a program for Linux.
echo "crun-wasm = [\"$(command -v runc)\"]" >>/etc/containers/containers.conf
tar -C "$AGENTVM_TEST_IMAGES/busybox" -c . |
    quiet engine import --quiet --os wasi --arch wasm --change "LABEL parity=$TAG" - "localhost/$TAG"
kernel_of_wasm() { run "localhost/$TAG" uname -r | kernels; }
checks | grep FAIL
before=$(kernel_of_wasm)

quiet agentvm setup
after=$(kernel_of_wasm 2>complaint)
if engine --version | grep -q ' 4\.[0-3]\.'; then
    # It has no runtimes for platforms.
    [[ "$before $after" == 'GUEST GUEST' ]]
else
    [[ "$before $after" == 'HOST ' ]]
    grep -q 'runtime refused-by-agentvm-setup is not available' complaint
    # The manual's way to run an image that one trusts.
    printf '[engine.platform_to_oci_runtime]\n"wasi/wasm" = "crun-wasm"\n' >wasm.conf
    [[ $(CONTAINERS_CONF_OVERRIDE=$PWD/wasm.conf kernel_of_wasm) == HOST ]]
fi
checks | tail -1
