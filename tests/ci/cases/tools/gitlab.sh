# gitlab-ci-local runs examples/gitlab: two stages, an artifact and a service.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
# Its two helper images are local too. This one waits for the HOST:PORT that it is given.
build - <<END
FROM $DEV
ENTRYPOINT ["bash", "-c", "until : </dev/tcp/\${0/://}; do sleep 1; done"]
END
example gitlab
commit
status quiet gitlab-ci-local --helper-image redis:7 --wait-image "$TAG"
for job in build test; do grep -v '^.*\$ ' ".gitlab-ci-local/output/$job.log"; done | kernels
await has_no_sandbox
echo "nothing is left"
