# setup gives CRI-O one drop-in and no other file, since it reads them all. CRI-O itself is not run.
# shellcheck source=tests/host/setup.sh
. "${0%/*}/../../setup.sh"
folder=/etc/crio/crio.conf.d
install -D /bin/true bin/crio
PATH=$PWD/bin:$PATH
printf '[crio.runtime.runtimes.crun]\nmonitor_path = "/usr/libexec/crio/conmon"\n' |
    install -D -m 644 /dev/stdin $folder/10-crio.conf
quiet agentvm setup
echo '[profiles.ci]' >>"$AGENTVM_CONFIG"
agentvm setup | grep -A1 ^cri-o
ls $folder
grep -E '^(\[|monitor_path)' $folder/zz-agentvm.conf
quiet agentvm setup --undo
ls $folder
rm -r /etc/crio
