#!/bin/bash
# Rust is formatted.
source "$(dirname "$0")/../lib.sh"
cargo fmt --all --check
