# The worker, the gateway and the gates.
{ config, lib, ... }:
let
  inherit (lib) mkIf mkMerge;
  cfg = config.services.sandbox-supervisor;

  serverOptions = what: {
    enable = lib.mkEnableOption what;
    openFirewall = lib.mkEnableOption "input to the port that it listens on";
    credentials = import ./credentials.nix lib;
  };

  server =
    name: group:
    mkIf cfg.${name}.enable {
      systemd.services."sandbox-${name}" = mkMerge [
        (cfg.units.${name} { inherit (cfg.settings.${name}) drainSeconds; })
        {
          stopIfChanged = false;
          serviceConfig = {
            Group = lib.mkForce group;
            LoadCredential = lib.mapAttrsToList (id: file: "${id}:${file}") cfg.${name}.credentials;
          };
        }
      ];
      users = {
        users."sandbox-${name}" = {
          isSystemUser = true;
          inherit group;
        };
        groups.${group} = { };
      };
      networking.firewall.allowedTCPPorts = mkIf cfg.${name}.openFirewall [
        (lib.toInt (lib.last (lib.splitString ":" cfg.settings.${name}.listen)))
      ];
    };

  unitFile = name: "${config.systemd.units."${name}.service".unit}/${name}.service";
in
{
  options.services.sandbox-supervisor = {
    worker = serverOptions "the worker, which puts the supervisor's routes on TCP";
    gateway = serverOptions "the gateway, which applications call, and its ledger";
    gates.enable = lib.mkOption {
      type = lib.types.bool;
      default = cfg.worker.enable;
      defaultText = lib.literalMD "`worker.enable`";
      description = "Whether to run smoke, selftest and audit at boot and for each new build, and file their reports.";
    };
  };

  config = mkMerge [
    (server "worker" cfg.settings.socketGroup)
    (server "gateway" "sandbox-gateway")

    (mkIf (cfg.worker.enable || cfg.gateway.enable) {
      systemd.services.sandbox-control = cfg.units.control;
    })

    (mkIf cfg.gates.enable {
      systemd.services.sandbox-gates = mkMerge [
        (cfg.units.gates {
          audited = [
            cfg.configFile
            cfg.manifestFile
          ]
          ++ map unitFile (
            lib.optional cfg.enable "sandbox-supervisor"
            ++ lib.optional cfg.worker.enable "sandbox-worker"
            ++ lib.optional cfg.gateway.enable "sandbox-gateway"
          );
        })
        # Restarted together with the others, so that it waits for the new daemon.
        { stopIfChanged = false; }
      ];
    })
  ];
}
