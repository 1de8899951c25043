# Cargo adds and fetches a crate, and cannot publish.
. "${0%/*}/../../lib.sh"
under crates-io <<'END'
cargo init --quiet --vcs none --name mine
cargo add --quiet demo
cargo fetch --quiet
ls ~/.cargo/registry/cache/*
export CARGO_REGISTRY_TOKEN=mine
fails cargo publish --no-verify
END
