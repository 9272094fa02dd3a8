#!/bin/bash
# deploy/systemd is what nixos/ renders, and systemd and nft accept it.
source "$(dirname "$0")/../lib.sh"
needs nix systemd-analyze nft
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

systemd-sysusers --dry-run --root="$scratch" "$PWD/sysusers.conf" 2>/dev/null || die "sysusers.conf is wrong"

# In a network namespace of its own, where `nft --check` may ask the kernel.
{
    cat proxy-only.nft
    echo "table inet host { chain input { $(sed -n 's/.*also needs: //p' proxy-only.nft); }; }"
} | unshare --map-root-user --net nft --check --file -
