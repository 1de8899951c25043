# With --uidmap, the container's processes and files have the mapped ids on the host.
# Podman only: Docker maps users for the whole daemon.
mkdir -m 777 work
cp -a "$AGENTVM_TEST_IMAGES/busybox" rootfs
chown -hR 200000:200000 rootfs
chmod 755 .
c=$(idle --uidmap 0:200000:65536 --gidmap 0:200000:65536 --volume "$PWD/work:/work" --rootfs "$PWD/rootfs")
engine exec --user 7 "$c" sh -c 'touch /work/file; stat -c %u /work/file /bin'
stat -c %u work/file
awk '$1 == "Uid:" { print $2 }' "/proc/$(inspect "$c" .State.Pid)/status"
