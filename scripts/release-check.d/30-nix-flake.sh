#!/bin/bash
# `nix flake check`: every package builds, and the NixOS tests pass.
source "$(dirname "$0")/../lib.sh"
needs nix
nix() { command nix --extra-experimental-features "nix-command flakes" "$@"; }

[[ $(nix eval --store dummy:// --expr 'builtins.compareVersions builtins.nixVersion "2.18"') != -1 ]] ||
    skip "nixpkgs needs Nix 2.18 or later"
features=$(nix show-config 2>/dev/null | grep ^system-features)
[[ $features == *kvm* ]] || skip "the NixOS tests need KVM"
# Any other fault of the lock, such as a wrong hash, fails below.
[[ $(nix flake archive --no-update-lock-file 2>&1) != *"unable to download"* ]] || skip "Nix cannot fetch nixpkgs"
nix flake check --no-update-lock-file --keep-going --print-build-logs
