# Fails if RustSec has an advisory against a crate in Cargo.lock. New ones appear without a push, so it also runs daily.
name: advisories
on:
  push:
    paths: [Cargo.lock, .github/workflows/advisories.yml]
  pull_request:
    paths: [Cargo.lock]
  schedule:
    - cron: 43 5 * * *
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: cargo install --locked cargo-audit
      - run: cargo audit --deny unsound --deny yanked
