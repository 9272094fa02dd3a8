#!/bin/bash
# `nix flake check`: every package builds, and the NixOS tests pass.
source "$(dirname "$0")/../lib.sh"
needs nix
nix() { command nix --extra-experimental-features "nix-command flakes" "$@"; }

[[ $(nix eval --store dummy:// --expr 'builtins.compareVersions builtins.nixVersion "2.18"') != -1 ]] ||
    skip "nixpkgs needs Nix 2.18 or later"
[[ $(nix config show 2>/dev/null || nix show-config) =~ system-features\ =[^$'\n']*kvm ]] || skip "the NixOS tests need KVM"
nix flake archive --no-update-lock-file >/dev/null || skip "Nix cannot fetch the locked nixpkgs"
nix flake check --no-update-lock-file --keep-going --print-build-logs
