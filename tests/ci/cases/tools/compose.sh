# Compose builds and runs examples/compose, whose volume outlives its containers.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
example compose
export COMPOSE_PROJECT_NAME=$TAG
trap 'docker compose down --volumes --rmi local --timeout 0 >&2' EXIT
visit() {
    await curl --fail --output ../answer localhost:8000
    kernels <../answer
}
docker compose up --build --wait >&2
visit
docker compose exec -T redis sh -c 'uname -r; redis-cli save' | kernels
docker compose down --timeout 0 >&2
docker compose up --wait >&2
visit
