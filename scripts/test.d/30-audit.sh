#!/bin/bash
# What is shipped holds no way around the sandbox. Exemptions are in policy/audit-exemptions.json.
source "$(dirname "$0")/../lib.sh"
cargo build --locked --all-features
"${CARGO_TARGET_DIR:-target}/debug/sandbox-supervisor" audit \
    src capability-shell/src policy nixos flake.nix deploy .github docs/{host,nixos,fleet}.md
