# A write to a mapping raises SIGBUS if the disk is full. A sparse file that fits stays sparse.
mkdir small
mount -t tmpfs -o size=1m small small
trap 'umount --lazy small' EXIT
fill='
import mmap, os, sys
fd = os.open("/small/file", os.O_RDWR | os.O_CREAT)
os.ftruncate(fd, 8 << 20)
shared = mmap.mmap(fd, 0)
for offset in range(0, 8 << 20, int(sys.argv[1])):
    shared[offset] = 120'
status run -v "$PWD/small:/small" "$DEV" python3 -c "$fill" 65536
echo "$(tr -cd x <small/file | wc -c) bytes written, $(du -k small/file | cut -f1) KiB used"
rm small/file
status run -v "$PWD/small:/small" "$DEV" python3 -c "$fill" 4096
