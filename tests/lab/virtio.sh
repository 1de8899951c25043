# shellcheck shell=bash disable=SC2154,SC2034
# The part of `run` that boots the AMD lab or the arm64 lab, which see shared folders through virtio-fs.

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
    echo "$(machine_arguments) $(module_arguments)" \
        root=/dev/nvme0n1 rootwait rw rootflags=noinit_itable,nobarrier nvme_core.io_timeout=600 \
        'init=/usr/bin/busybox -- sh -c "mount -t virtiofs job /mnt && exec /mnt/init"'
}

# The disk's changes go to a file that QEMU has already unlinked.
boot() {
    local devices=()
    serve_shares
    start_qemu -kernel "$host_kernel/vmlinux" -append "$(kernel_arguments)" \
        -drive "if=none,id=root,format=raw,snapshot=on,file=$host/root.ext4" -device nvme,drive=root,serial=lab \
        -drive "if=virtio,format=raw,readonly=on,file=$images_disk"
}
