# shellcheck shell=bash
# Fills ./inner with the files of a small image for a nested engine: busybox, curl, and a bundle of its own.

cp -a "$AGENTVM_TEST_IMAGES/busybox" inner
for library in $(chroot "$FILES/root" ldd /usr/bin/curl | grep -o '/[^ ]*'); do
    chroot "$FILES/root" cat "$library" | install -D /dev/stdin "inner$library"
done
cp "$FILES/root/usr/bin/curl" inner/bin/
install -D -m 644 ca.pem inner/etc/ssl/certs/ca-certificates.crt
