# Podman only: setup moves what an earlier release wrote into a drop-in, which wins, and doctor fails when it does not.
# shellcheck source=tests/host/setup.sh disable=SC2119
. "${0%/*}/../../setup.sh"
main=/etc/containers/containers.conf folder=/etc/containers/containers.conf.d
sed -i '/agentvm/d' $main
cp $main original
cp $main $main.before-agentvm
sed -i -e 's/^runtime = .*/runtime = "agentvm"\nruntime_supports_nocgroup = ["crun", "krun", "agentvm"]/' \
    -e "/^\[engine.runtimes\]/a agentvm = [\"$AGENTVM_TEST_BINARY\"]" $main
mkdir -p $folder
printf '[engine]\nruntime = "runc"\n' >$folder/99-site.conf
echo "before: $(kernel_of)"
checks | grep -v '^ok'

quiet agentvm setup
cmp original $main
[[ ! -e $main.before-agentvm ]]
echo "after: $(kernel_of)"
checks

echo "-- a later drop-in"
mv $folder/{99,zzz}-site.conf
agentvm setup | grep ^warning
checks | grep -c '^FAIL'
rm $folder/zzz-site.conf

echo "-- a build that leaves the runtime out"
BUILDAH_ISOLATION=chroot checks | grep -v '^ok'

quiet agentvm setup --undo
cmp original $main
[[ -e $folder ]] || echo undone
