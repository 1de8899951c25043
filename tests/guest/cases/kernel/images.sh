# A privileged container mounts the file systems that images are packed in.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
script --privileged <<'END'
mkdir /tmp/files && cd /tmp
# Enough to be compressed.
yes hello | head -n 9999 >files/file
show() { mount -o loop image /mnt && echo "$1: $(tail -n 1 /mnt/file)" && umount /mnt && rm image; }
for method in gzip lz4 lzo xz zstd; do
    mksquashfs files image -quiet -no-progress -comp $method
    show $method
done
mkfs.erofs --quiet -zlz4 image files
show erofs
mkfs.vfat -C image 1024 >/dev/null
mount -o loop image /mnt && cp files/file /mnt && umount /mnt
show vfat
END
