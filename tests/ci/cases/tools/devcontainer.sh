# The Dev Containers CLI builds and starts examples/devcontainer, and shares the workspace with it.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
example devcontainer
dev() { devcontainer "$1" --workspace-folder . --id-label "parity=$TAG" "${@:2}"; }
dev up 2>log | jq -r .outcome
cat log >&2
# The output of postCreateCommand.
tr -d '\r' <log | kernels | grep -o 'GUEST$'
echo "from the host" >note
dev exec sh -c 'cat /built-on note; uname -r >answer' | kernels
kernels <answer
status dev exec sh -c 'exit 5'
