# What each package hands to nixpkgs's builders, without nixpkgs. scripts/release-check runs it by hand.
{ outputs }:
let
  stdenv = {
    mkDerivation = recipe: recipe;
    hostPlatform.parsed.cpu.name = builtins.head (builtins.split "-" builtins.currentSystem);
  };
  standIns = {
    inherit stdenv;
    stdenvNoCC = stdenv;
    rustPlatform.buildRustPackage = stdenv.mkDerivation;
    fetchurl = source: source;
    withTestControls = false;
  };

  recipeOf =
    name:
    let
      package = import ../../nixos/packages/${name}.nix;
      inputs = builtins.mapAttrs (input: _: standIns.${input} or "${outputs}/${input}") (
        builtins.functionArgs package
      );
    in
    removeAttrs (package inputs) [
      "cargoLock"
      "meta"
    ];
in
builtins.mapAttrs (name: _: recipeOf name) {
  bubblewrap = null;
  policy = null;
  programs = null;
  supervisor = null;
}
