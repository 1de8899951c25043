name: Prepare
description: Gives a job's Debian 12 container what `make` needs, and restores what earlier runs have built.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        # The runner's user owns the checkout, and the job runs as root.
        git config --global --add safe.directory "$GITHUB_WORKSPACE"
        scripts/install-prerequisites build
    - uses: actions/cache@v5
      with:
        # Only the kernels, without the tree that they were built in.
        path: |
          ~/.cache/agentvm/kernel/vmlinux-*
          ~/.cargo/registry/cache
        key: build-${{ hashFiles('Cargo.lock', 'kernel-config/**') }}
