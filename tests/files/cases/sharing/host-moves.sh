# What is cached for long still follows the host: moved and replaced directories, links and floods.
mkdir -p work/a/sub work/dir
echo kept >work/a/sub/file
echo old >work/dir/file
echo one >outside
ln outside work/linked
c=$(start -v "$PWD/work:/work" -v "$PWD/work:/again" -w /work/a/sub "$BUSYBOX" sleep 86400)
inside() { engine exec -w / "$c" sh -c "$1"; }
quiet inside 'cat /work/a/sub/file /work/dir/file /work/linked /again/dir/file'
mv work/a work/b
inside 'echo moved: $(readlink /proc/1/cwd) $(cat /proc/1/cwd/file)'
rm -r work/dir
mkdir work/dir
echo new >work/dir/file
inside 'echo replaced: $(cat /work/dir/file)'
echo two >outside
inside 'echo hard link: $(cat /work/linked)'
quiet inside 'ls /again/dir; echo through the other >/work/dir/more'
inside 'echo two mounts: $(cat /again/dir/more)'
quiet inside 'ls /work/b'
(cd work/b && seq -f file%g 20000 | xargs touch)
inside 'echo busy: $(ls /work/b | grep -c file)'
