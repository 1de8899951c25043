# A BuildKit step is in agentvm ls while it runs, and interrupting the build ends its VM.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
printf '%s\n' "FROM $BUSYBOX" 'RUN echo "waiting on $(uname -r)"; sleep 86400' >Dockerfile
env --default-signal=INT docker buildx build --no-cache --progress plain . 2>log &
await grep -q 'waiting on [0-9]' log
grep -Eo 'waiting on [0-9].*' log | kernels
agentvm ls --json | jq -r '.[].state'
pkill -INT --parent $!
wait $! || echo "interrupted"
await has_no_sandbox
echo "nothing is left"
