#!/bin/bash
# The library builds alone, with or without TLS, with no Zig and no C library.
source "$(dirname "$0")/../lib.sh"
export ZIG=/nonexistent PKG_CONFIG_LIBDIR=/nonexistent
cargo build --locked --no-default-features
cargo build --locked --no-default-features --features tls
