# Publishes the packages of a tag such as v0.1.0, once they have passed their tests.
name: release
on:
  push:
    tags: ['v[0-9]*']
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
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
      - name: Stop unless the tag is the version in Cargo.toml
        run: grep -xF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      # A release is built from nothing, so it restores no cache.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make dist
      - run: make test
      - name: Install each package in a fresh root
        run: for kind in deb rpm tar tar-user; do tests/package/fresh-root target/dist ./life $kind; done
      - name: Add the kernel's source, which its licence requires
        run: |
          cp /usr/src/linux-source-6.12.tar.xz target/dist/
          cd target/dist && sha256sum linux-source-6.12.tar.xz >>SHA256SUMS
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: target/dist
          if-no-files-found: error
  action:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist
      - uses: ./
        with:
          package: dist
      - run: docker run --rm debian:12 uname -r | grep -e '-agentvm$'
  # The only job that may write, and it runs nothing from the repository.
  publish:
    needs: action
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
      - run: sha256sum --check --strict SHA256SUMS
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes "CHANGELOG.md lists the changes." ./*
