name: test
on: [push, pull_request]
permissions:
  contents: read
concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true
jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container: debian:12
    steps:
      # Without git, the next step would fetch an archive and not a repository.
      - run: apt-get -qq update && apt-get -qq install --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: apt-get -qq install --no-install-recommends python3-venv shellcheck
      - run: make check
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      image: debian:12
      # The tests make namespaces and cgroups, and their engines cannot keep images on an overlay.
      options: --privileged --init --cgroupns host --volume /var/tmp --volume /lib/modules:/lib/modules:ro
    env:
      SLOW: 3
    steps:
      # Without git, the next step would fetch an archive and not a repository.
      - run: apt-get -qq update && apt-get -qq install --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: make test
