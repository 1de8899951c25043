# A privileged systemd mounts a folder when it is first used.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
c=$(start --privileged --tmpfs /run --env container=docker localhost/guest-tools /lib/systemd/systemd)
await engine exec "$c" test -e /run/systemd/private
engine exec "$c" sh -ec '
    cd /run/systemd/system
    printf "[Mount]\nWhat=tmpfs\nWhere=/mnt\nType=tmpfs\n" >mnt.mount
    printf "[Automount]\nWhere=/mnt\n" >mnt.automount
    systemctl start mnt.automount
    kinds() { grep " /mnt " /proc/mounts | cut -d " " -f 3 | xargs; }
    kinds; touch /mnt/file; kinds'
