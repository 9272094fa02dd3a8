pkgs: rec {
  bubblewrap = pkgs.callPackage ./bubblewrap.nix { };
  programs = pkgs.callPackage ./programs.nix { };
  policy = pkgs.callPackage ./policy.nix { };
  sandbox-supervisor = pkgs.callPackage ./supervisor.nix { inherit bubblewrap programs policy; };
  image = pkgs.callPackage ./image.nix { inherit sandbox-supervisor; };
}
