# The flake's checks, besides its packages.
{
  pkgs,
  packages,
  module,
}:
let
  inherit (pkgs) lib;

  kernels = {
    "" = pkgs.linuxPackages;
    "-latest-kernel" = pkgs.linuxPackages_latest;
  };

  # NAME.nix is the machine, and NAME.py drives it.
  onEachKernel =
    name:
    lib.mapAttrs' (suffix: kernelPackages: {
      name = name + suffix;
      value = pkgs.testers.runNixOSTest {
        name = "sandbox-supervisor-${name}${suffix}";
        globalTimeout = 2 * 3600;
        nodes.machine = {
          imports = [
            module
            ./${name}.nix
          ];
          _module.args = { inherit packages; };
          boot = {
            inherit kernelPackages;
            # A test machine has 2, under which a payload's overrun would panic it.
            kernel.sysctl."vm.panic_on_oom" = lib.mkForce 0;
          };
          services.sandbox-supervisor.enable = lib.mkDefault true;
          virtualisation = {
            cores = 2;
            diskSize = 16384;
            memorySize = 4096;
          };
        };
        testScript = builtins.readFile ./${name}.py;
      };
    }) kernels;
in
lib.mergeAttrsList (
  map onEachKernel [
    "appliance"
    "scenarios"
    "standalone"
    "switch"
  ]
)
// {
  assertions = import ./assertions.nix { inherit pkgs module; };
}
