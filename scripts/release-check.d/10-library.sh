#!/bin/bash
# The library builds alone, with no Zig and no C library.
source "$(dirname "$0")/../lib.sh"
ZIG=/nonexistent PKG_CONFIG_LIBDIR=/nonexistent cargo build --locked --no-default-features
