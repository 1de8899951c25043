# setup goes by what containerd makes of its files, and doctor fails if an import undoes the registration.
# shellcheck source=tests/host/setup.sh
. "${0%/*}/../../setup.sh"
file=/etc/containerd/config.toml imported=/etc/containerd/site.toml
version=$(containerd config default | sed -n 's/^version = //p')
plugin=io.containerd.grpc.v1.cri
((version < 3)) || plugin=io.containerd.cri.v1.runtime
rm -f $file
quiet agentvm setup
[[ $(head -1 $file) == "version = $version" ]] && echo "a new file has containerd's version"
quiet agentvm setup --undo

printf 'version = %s\nimports = ["%s"]\n' "$version" $imported >$file
printf 'version = %s\n[plugins."%s".containerd.runtimes.runc.options]\nSystemdCgroup = true\n' "$version" $plugin >$imported
agentvm setup >said
grep -c 'SystemdCgroup = true' $file
# containerd 1 takes a plugin's settings from one file, and containerd 2 merges them.
if ((version < 3)); then
    grep -q "^warning  *containerd: a file that $file imports replaces" said
    agentvm doctor | grep -q '^FAIL  containerd'
else
    grep ^warning said || true
    [[ $(containerd config dump | grep -c 'SystemdCgroup = true') == 2 ]]
    agentvm doctor | grep -q '^ok    containerd'
fi
