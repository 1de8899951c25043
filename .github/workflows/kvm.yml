# The kvm backend on a CPU that really virtualizes. The repository's variable KVM_RUNNER may name a runner's label.
# A pull request never starts this, since that runner may be someone's own machine.
name: kvm
on:
  workflow_dispatch:
  schedule:
    - cron: 17 3 * * 1
permissions:
  contents: read
jobs:
  kvm:
    strategy:
      fail-fast: false
      # Each has a runner to itself, so that the suites do not disturb the figures.
      matrix:
        targets:
          - test-lab-rust test-lab-docker test-lab-files test-lab-launch test-lab-policy test-lab-undo
          - bench
    runs-on: ${{ vars.KVM_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 240
    container:
      image: debian:12
      # The tests make namespaces and cgroups, and their engines cannot keep images on an overlay.
      options: --privileged --init --cgroupns host --volume /var/tmp --volume /lib/modules:/lib/modules:ro
    steps:
      # Without git, the next step would fetch an archive and not a repository.
      - run: apt-get -qq update && apt-get -qq install --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Stop unless KVM is real, as the tests would otherwise emulate it
        shell: bash
        run: |
          . scripts/lib.sh
          has_hardware_kvm || die "this runner has no hardware KVM; set the variable KVM_RUNNER to one that has"
      - uses: ./.github/actions/prepare
      - shell: bash
        env:
          TARGETS: ${{ matrix.targets }}
        run: xargs make --keep-going <<<"$TARGETS"
      - if: ${{ !cancelled() && matrix.targets == 'bench' }}
        uses: actions/upload-artifact@v6
        with:
          name: figures
          path: target/bench.json
          if-no-files-found: error
