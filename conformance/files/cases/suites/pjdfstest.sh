# pjdfstest passes, on a bind mount and on the rootfs, wherever it passes under runc.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
cat >config.toml <<'END'
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
[dummy_auth]
entries = [["nobody", "nogroup"], ["pjdfstest", "pjdfstest"]]
END
chmod 755 .
passed() {
    run "${TOOLS[@]}" -v "$PWD:/work" "$DEV" /tools/pjdfstest -c /work/config.toml -p "$1" >log || true
    awk '$2 == "ok" { print $1 }' log | sort
}
for place in /work /opt; do
    RUNTIME=runc passed $place >expected
    (($(wc -l <expected) > 300))
    passed $place >actual
    # glibc knows no link limit for FUSE, so that one test skips itself.
    awk '$1 == "link::link_count_max" && $2 == "skipped" { print $1 }' log | sort -u - actual |
        comm -13 - expected | grep . || echo "$place: as under runc"
done
