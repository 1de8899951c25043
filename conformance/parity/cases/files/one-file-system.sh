# A mount is another file system, so find -xdev stops at it.
mkdir -p source/dir
touch source/dir/mounted
run -v "$PWD/source:/tmp/mount" "$BUSYBOX" sh -c 'touch /tmp/own; find /tmp -xdev | sort; find /tmp/mount -xdev'
