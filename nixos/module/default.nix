# services.sandbox-supervisor. docs/nixos.md describes every option.
{
  imports = [
    ./assertions.nix
    ./configuration.nix
    ./images.nix
    ./profiles.nix
    ./proxy-only.nix
    ./services.nix
    ./supervisor.nix
  ];
}
