# shellcheck shell=bash disable=SC2154,SC2034
# The part of `run` that boots the Intel lab: Bochs, which has no virtio devices, and so gets copies
# of the shared files on a disk.

build_cd() { "$here/make-intel-cd" "$1"; }

# The checkout's files that git does not ignore, and what the tests need from outside them.
paths_to_copy() {
    local file
    git -C "$CHECKOUT" ls-files -z --cached --others --exclude-standard |
        while IFS= read -r -d '' file; do [[ ! -e $CHECKOUT/$file ]] || printf '%s\0' "$CHECKOUT/$file"; done
    printf '%s\0' "$CHECKOUT/target/release/agentvm" "$kernel" "${extra_shares[@]}"
    [[ ! -f ${AGENTVM_CONFIG-} ]] || realpath --zero "$AGENTVM_CONFIG"
}

make_job_disk() {
    mkdir -p "${shares[@]/#/$job/copies}" "$job/copies$PWD"
    paths_to_copy | sed --null-data 's#^/##' | tar --create --directory=/ --null --files-from=- |
        tar --extract --directory="$job/copies"
    mke2fs -q -t ext4 -O ^has_journal,^metadata_csum -d "$job" "$scratch/job.ext4" \
        "$(($(du --summarize --block-size=1M "$job" | cut -f1) * 2 + 256))M" >/dev/null
    rm -rf "$job/copies"
}

# A later model would not do: Linux finds the XSAVE sizes of Bochs's Skylake inconsistent. With
# `sync=none`, time is the count of instructions. Writes to a volatile disk go to its journal.
configuration() {
    cat <<END
cpu: model=corei7_haswell_4770, count=1, ips=400000000, ignore_bad_msrs=1, reset_on_triple_fault=0
clock: sync=none, time0=utc
memory: guest=2048, host=2048
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/vgabios/vgabios.bin
display_library: term
speaker: enabled=0
sound: driver=dummy
ata0-master: type=disk, mode=volatile, path="$host/root.ext4", journal=root.journal
ata0-slave: type=disk, mode=flat, path=job.ext4
ata1-master: type=cdrom, status=inserted, path="$cd/boot.iso"
ata1-slave: type=disk, mode=volatile, path="$images_disk", journal=images.journal
boot: cdrom
com1: enabled=1, mode=file, dev=console
com2: enabled=1, mode=file, dev="$job/stdout"
com3: enabled=1, mode=file, dev="$job/stderr"
com4: enabled=1, mode=file, dev="$job/status"
panic: action=fatal
error: action=ignore
info: action=ignore
END
}

# Debian's Bochs starts in its debugger, which must be told to continue.
boot() {
    local cd
    cd=$(cached lab-intel "$(digest "$here"/{make-intel-cd,intel-initramfs})" build_cd)
    make_job_disk
    configuration >"$scratch/bochsrc"
    echo continue >"$scratch/debugger"
    TERM=vt100 env --chdir="$scratch" setpriv --pdeathsig KILL \
        bochs -q -f bochsrc -rc debugger </dev/null &>>"$scratch/log" &
    emulator=$!
}
