# The package, and the one configuration file that every service reads.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) mkOption types;
  cfg = config.services.sandbox-supervisor;
  toml = pkgs.formats.toml { };

  seccompDir = "${cfg.package.policy}/share/sandbox-supervisor/seccomp";
  assets = {
    bwrap = "${cfg.package.bubblewrap}/bin/bwrap";
    manifest = cfg.manifestFile;
    inherit seccompDir;
  };
  pinned = {
    inherit (assets) bwrap manifest;
    capabilityShell = "${cfg.package.programs}/bin/capability-shell";
    sandboxInit = "${cfg.package.programs}/bin/sandbox-init";
    seccompBase = "${seccompDir}/base-allowlist.json";
    seccompBrowserAction = "${seccompDir}/browser-action-allowlist.json";
    seccompExecArgv = "${seccompDir}/exec-argv-allowlist.json";
  };

  setting =
    type: default: description:
    mkOption { inherit type default description; };
  drainSeconds =
    default:
    setting types.ints.unsigned default
      "How long work in flight may go on after the service is told to stop.";
in
{
  options.services.sandbox-supervisor = {
    package = mkOption {
      type = types.package;
      default = (import ../packages pkgs).sandbox-supervisor;
      defaultText = lib.literalMD "the flake's package";
      description = "The daemon, with the bubblewrap, Zig programs and policy that it was built for.";
    };

    settings = mkOption {
      default = { };
      example = {
        admission.maxConcurrent = 32;
        pool.max = 16;
      };
      description = "The configuration file. The daemon's own `validate` checks it when the system is built.";
      type = types.submodule {
        freeformType = toml.type;
        # Those that the module reads itself.
        options = {
          root =
            setting types.str "/var/lib/sandbox-supervisor"
              "Where workspaces, artifacts and the signing key lie.";
          socket =
            setting types.str "/run/sandbox-supervisor/supervisor.sock"
              "The socket: root's, with mode 0660.";
          socketGroup = setting types.str "sandbox-supervisor" "The group whose members may use the socket.";
          uids = {
            first =
              setting types.ints.positive 1879113728
                "The first of the uids and gids reserved for operations.";
            count = setting types.ints.positive 1024 "How many are reserved.";
          };
          admission.drainSeconds = drainSeconds 20;
          worker = {
            listen = setting types.str "127.0.0.1:7401" "The worker's address and port.";
            drainSeconds = drainSeconds 30;
          };
          gateway = {
            listen = setting types.str "127.0.0.1:7400" "The gateway's address and port.";
            drainSeconds = drainSeconds 30;
          };
        };
      };
    };

    configFile = mkOption {
      type = types.path;
      readOnly = true;
      description = "The generated configuration, with the hash of every asset as its pin.";
    };

    units = mkOption {
      type = types.raw;
      internal = true;
      readOnly = true;
      description = "The definitions that deploy/systemd is rendered from too.";
    };
  };

  config = {
    services.sandbox-supervisor = {
      configFile = pkgs.runCommand "sandbox-supervisor.toml" { } ''
        bash ${./pin-and-validate.sh} ${lib.getExe cfg.package} \
          ${toml.generate "sandbox-supervisor-settings.toml" (cfg.settings // assets)} $out \
          ${toString (lib.mapAttrsToList (name: file: "${name}=${file}") pinned)}
      '';

      units = import ../units.nix {
        program = lib.getExe cfg.package;
        config = cfg.configFile;
      };
    };

    environment = lib.mkIf (cfg.enable || cfg.gateway.enable) {
      # With its completions and man pages.
      systemPackages = [ cfg.package ];
      # For the commands that an operator types. The units name the store's copy, so a change restarts them.
      etc."sandbox-supervisor/config.toml".source = cfg.configFile;
      etc."sandbox-supervisor/manifest.json".source = cfg.manifestFile;
    };
  };
}
