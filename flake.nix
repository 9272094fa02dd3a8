{
  description = "Runs hostile code in fresh bubblewrap sandboxes and returns signed evidence";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs =
    { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;
      forEachSystem =
        outputsFor:
        lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (
          system: outputsFor nixpkgs.legacyPackages.${system} self.packages.${system}
        );
    in
    {
      packages = forEachSystem (pkgs: _: import ./nixos/packages pkgs);

      overlays.default = final: _: { inherit (import ./nixos/packages final) sandbox-supervisor; };

      # The package comes from this flake's nixpkgs, so a host runs the build that `nix flake check` tested.
      nixosModules.default =
        { pkgs, ... }:
        {
          imports = [ ./nixos/module ];
          services.sandbox-supervisor.package =
            lib.mkDefault
              self.packages.${pkgs.stdenv.hostPlatform.system}.sandbox-supervisor;
        };

      nixosConfigurations.example = lib.nixosSystem {
        modules = [
          self.nixosModules.default
          ./nixos/example/configuration.nix
        ];
      };

      checks = forEachSystem (
        pkgs: packages:
        packages
        // import ./vm-tests/nixos {
          inherit pkgs packages;
          module = self.nixosModules.default;
        }
      );

      devShells = forEachSystem (
        pkgs: packages: {
          default = pkgs.mkShell {
            inputsFrom = [ packages.sandbox-supervisor ];
            packages = [
              packages.bubblewrap
              pkgs.clippy
              pkgs.deadnix
              pkgs.nodejs
              pkgs.python3
              pkgs.ruff
              pkgs.rustfmt
              pkgs.statix
              pkgs.xfsprogs
              pkgs.zig_0_15
            ];
          };
        }
      );

      formatter = forEachSystem (pkgs: _: pkgs.nixfmt-tree);
    };
}
