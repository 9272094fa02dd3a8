# No service: only what `nix run` starts.
{ packages, ... }:
{
  services.sandbox-supervisor.enable = false;
  environment.systemPackages = [ packages.default ];
  users.users.visitor.isNormalUser = true;
}
