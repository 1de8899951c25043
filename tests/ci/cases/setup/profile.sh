# With a profile as the default, a BuildKit step reaches only what the profile allows.
# This restarts the daemon, so cases run one at a time.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
config=/etc/agentvm/config.toml
cp $config original
trap 'agentvm setup --undo >&2; cat original >$config; agentvm setup --default >&2; restart_docker' EXIT
ip address add 203.0.113.1/32 dev lo
echo fetched >page
for port in 8001 8002; do "$AGENTVM_TEST_IMAGES/busybox/bin/busybox" httpd -f -p 203.0.113.1:$port & done
cat >Dockerfile <<END
FROM $BUSYBOX
RUN uname -r >/report; for port in 8001 8002; do wget -qO- http://203.0.113.1:\$port/page || echo blocked; done >>/report
END
show() {
    build .
    docker run --rm "$TAG" cat /report | kernels
}
for port in 8001 8002; do await curl -f http://203.0.113.1:$port/page; done
show
printf '%s\n' '[profiles.ci]' 'allow = ["203.0.113.1:8001"]' >>$config
agentvm --profile ci setup --default >&2
restart_docker
show
