pkgs: rec {
  bubblewrap = pkgs.callPackage ./bubblewrap.nix { };
  programs = pkgs.callPackage ./programs.nix { };
  policy = pkgs.callPackage ./policy.nix { };
  sandbox-supervisor = pkgs.callPackage ./supervisor.nix { inherit bubblewrap programs policy; };
  default = pkgs.callPackage ./standalone.nix { inherit sandbox-supervisor; };
  image = pkgs.callPackage ./image.nix { inherit sandbox-supervisor; };
}
