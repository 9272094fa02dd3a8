#!/bin/bash
# Clippy has no warning, in tests either.
source "$(dirname "$0")/../lib.sh"
cargo clippy --locked --workspace --all-features --all-targets -- -D warnings
# Alone, the library sees the protocol's types as non-exhaustive.
cargo check --locked --no-default-features
