#!/bin/bash
# Zig is formatted and passes its unit tests.
source "$(dirname "$0")/../lib.sh"
mapfile -t files < <(sources '*.zig')
zig fmt --check "${files[@]}"
cd capability-shell
zig build test
