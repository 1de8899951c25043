# BuildKit runs each step in a guest, and keeps its files, its output and its status.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
DOCKER_BUILDKIT=1 try_builder
grep -o -m1 'load build definition' log
