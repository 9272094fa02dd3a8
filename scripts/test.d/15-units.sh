#!/bin/bash
# deploy/systemd is what nixos/ renders, and systemd accepts every unit.
source "$(dirname "$0")/../lib.sh"
needs nix systemd-analyze
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

scripts/render-units "$scratch/fresh"
diff -ru deploy/systemd "$scratch/fresh" || die "deploy/systemd has drifted: run scripts/render-units"

# `verify` wants a program that exists, and only warns of a misspelt key.
scripts/render-units "$scratch/units" "$(type -P true)"
cd "$scratch/units"
install -Dm644 proxy-only.conf sandbox-supervisor.service.d/proxy-only.conf
complaints=$(systemd-analyze verify --recursive-errors=no ./*.service ./*.slice 2>&1) || die "$complaints"
if grep -F sandbox- <<<"$complaints"; then die "systemd does not accept a setting"; fi
