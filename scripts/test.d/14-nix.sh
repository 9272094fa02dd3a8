#!/bin/bash
# The Nix parses and passes statix and deadnix.
source "$(dirname "$0")/../lib.sh"
needs nix-instantiate
mapfile -t files < <(sources '*.nix')
nix-instantiate --store dummy:// --parse "${files[@]}" >/dev/null
needs statix deadnix
for file in "${files[@]}"; do statix check "$file"; done
deadnix --fail "${files[@]}"
