#!/bin/bash
# The Zig programs build for aarch64. The unit tests check the filters' verdicts for it.
source "$(dirname "$0")/../lib.sh"
cd capability-shell
zig build -Dtarget=aarch64-linux --prefix zig-out/aarch64
for program in zig-out/aarch64/bin/{sandbox-init,capability-shell,probe,tool}; do
    # An ELF header's e_machine; 183 is AArch64.
    (($(od -An -tu2 -j18 -N2 "$program") == 183)) || die "$program is not for aarch64"
done
