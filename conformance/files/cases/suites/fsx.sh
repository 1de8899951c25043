# fsx checks 100,000 operations of every kind on a bind mount, and 10,000 on the rootfs.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
cat >config.toml <<'END'
[weights]
close_open = 1
copy_file_range = 1
fdatasync = 0.1
fsync = 0.1
invalidate = 1
posix_fadvise = 1
posix_fallocate = 1
punch_hole = 1
sendfile = 1
END
run "${TOOLS[@]}" -v "$PWD:/work" "$DEV" sh -ec '
    /tools/fsx -f /work/config.toml -S 1 -N 100000 /work/file
    /tools/fsx -f /work/config.toml -S 2 -N 10000 /opt/file'
