#!/bin/bash
# Rust's unit, golden and property tests, with the schema and seccomp checks.
source "$(dirname "$0")/../lib.sh"
cargo test --locked --workspace --all-features
