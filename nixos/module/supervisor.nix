{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) mkIf mkOption types;
  cfg = config.services.sandbox-supervisor;
  inherit (cfg.settings) root socketGroup;
in
{
  options.services.sandbox-supervisor = {
    enable = lib.mkEnableOption "the Sandbox Supervisor, which runs hostile code in sandboxes";

    dataDevice = mkOption {
      type = types.nullOr types.str;
      default = null;
      example = "/dev/disk/by-label/sandbox";
      description = ''
        A device that holds XFS, to mount at `settings.root` with project quotas. Without one, the daemon
        makes an image of `settings.disk.imageBytes` there.
      '';
    };

    memoryMax = mkOption {
      type = types.str;
      default = cfg.units.slice.sliceConfig.MemoryMax;
      defaultText = "90%";
      example = "48G";
      description = "The memory of the daemon and all of its sandboxes together.";
    };
  };

  config = mkIf cfg.enable {
    systemd = {
      slices.sandbox-supervisor = cfg.units.slice // {
        sliceConfig.MemoryMax = cfg.memoryMax;
      };

      services.sandbox-supervisor = lib.mkMerge [
        (cfg.units.supervisor { inherit (cfg.settings.admission) drainSeconds; })
        {
          # mkfs.xfs, for the image.
          path = [ pkgs.xfsprogs ];
          # One restart after the switch, not a stop before it and a start after.
          stopIfChanged = false;
        }
        (mkIf (root != "/var/lib/sandbox-supervisor") {
          after = [ "systemd-tmpfiles-resetup.service" ];
          unitConfig.RequiresMountsFor = [ root ];
          serviceConfig.ReadWritePaths = [ root ];
        })
      ];

      # systemd 262 would make a socket the core handler, which no limit keeps a payload's dump from.
      services.systemd-coredumpd.enable = false;

      tmpfiles.settings.sandbox-supervisor.${root}.d.mode = "0711";
    };

    users.groups.${socketGroup} = { };

    boot = {
      supportedFilesystems = [ "xfs" ];
      # Loaded at boot, in case `security.lockKernelModules` forbids it later.
      kernelModules = [
        "loop"
        "overlay"
        "xfs"
      ];
    };

    fileSystems = mkIf (cfg.dataDevice != null) {
      ${root} = {
        device = cfg.dataDevice;
        fsType = "xfs";
        # Not noexec: the daemon sets that for each mount of a sandbox, as its profile says.
        options = [
          "nodev"
          "nosuid"
          "prjquota"
        ];
      };
    };
  };
}
