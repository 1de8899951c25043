# act runs examples/github-actions: several steps in a job's container, beside a service.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
example github-actions
commit
run_workflow
await has_no_sandbox
echo "nothing is left"
