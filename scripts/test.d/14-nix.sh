#!/bin/bash
# The Nix parses and passes statix and deadnix.
source "$(dirname "$0")/../lib.sh"
needs nix-instantiate
mapfile -t files < <(sources '*.nix')
nix-instantiate --store dummy:// --parse "${files[@]}" >/dev/null
needs statix deadnix
failed=0
for file in "${files[@]}"; do statix check --format errfmt "$file" || failed=1; done
((failed == 0))
deadnix --fail "${files[@]}"
