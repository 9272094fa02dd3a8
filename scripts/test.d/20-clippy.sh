#!/bin/bash
# Clippy has no warning, in tests either.
source "$(dirname "$0")/../lib.sh"
cargo clippy --locked --workspace --all-features --all-targets -- -D warnings
