# The classic builder runs each step in a guest, and keeps its files, its output and its status.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
DOCKER_BUILDKIT=0 try_builder
grep -o -m1 '^Step 1/' log
