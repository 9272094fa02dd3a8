# A dedicated host with every service on it. docs/fleet.md leads from here to the first served request.
{ pkgs, ... }:
{
  imports = [ ./disks.nix ];

  services.sandbox-supervisor = {
    enable = true;
    proxyOnly.enable = true;
    browser.enable = true;
    worker.enable = true;
    gateway.enable = true;

    profiles = {
      default.packages = [ pkgs.python3 ];
      python.egress = [
        "files.pythonhosted.org:443"
        "pypi.org:443"
      ];
      browser.egress = [ "*.example.org:443" ];
      build.enable = true;
      judge.limits.memoryMaxBytes = 1024 * 1024 * 1024;
    };

    settings = {
      admission.maxConcurrent = 32;
      pool.max = 16;
      gateway.orgs.acme.profiles = [
        "browser"
        "default"
        "python"
      ];
    };
  };

  networking.hostName = "sandbox";
  # Add your key to users.users.root.openssh.authorizedKeys.keys.
  services.openssh.enable = true;
  nixpkgs.hostPlatform = "x86_64-linux";
  system.stateVersion = "26.05";
}
