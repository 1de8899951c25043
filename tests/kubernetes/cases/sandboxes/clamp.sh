# In a pod, a container with a memory limit has a memory limiter: the only process that can write that limit, and jailed.
# shellcheck source=tests/kubernetes/lib.sh
. "$KUBERNETES_LIB"
pod limited <<<'containers: [{name: app, image: IMAGE, resources: {limits: {memory: 128Mi}}}]'
running limited app
limiter=/proc/$(pgrep --exact agentvm-limiter)
grep -E '^(CapPrm|CapBnd|NoNewPrivs|Seccomp):' "$limiter/status" | xargs
echo "in its root: $(find "$limiter/root/" -mindepth 1 | wc -l)"
readlink "$limiter"/fd/* | sed -E 's/:.*//; s/.*null/null/; s/.*memory\.(max|limit_in_bytes)/limit/; s/.*memory\..*/usage/' | sort | xargs
for pid in $(pgrep --ns "${limiter#/proc/}" --nslist pid); do
    [[ ! $(find "/proc/$pid/fd" -lname '*/memory.*') ]] || cat "/proc/$pid/comm"
done
