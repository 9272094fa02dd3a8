# Declared images, each with a unit that pulls or imports it.
{
  config,
  lib,
  utils,
  ...
}:
let
  inherit (lib) mkOption types;
  cfg = config.services.sandbox-supervisor;

  optional =
    type: example: description:
    mkOption {
      inherit example description;
      type = types.nullOr type;
      default = null;
    };

  arguments =
    name: image:
    (
      if image.source != null then
        [
          "import"
          name
          "${image.source}"
        ]
      else
        [
          "pull"
          (toString image.reference) # a missing one is for the assertion to name
          "--name=${name}"
        ]
    )
    ++ [
      (if image.org == null then "--shared" else "--org=${image.org}")
      "--socket=${cfg.settings.socket}"
    ];

  unit =
    name: image:
    lib.nameValuePair "sandbox-image-${utils.escapeSystemdPath name}" (
      lib.mkMerge [
        (cfg.units.image {
          arguments = utils.escapeSystemdExecArgs (arguments name image);
          group = cfg.settings.socketGroup;
        })
        (lib.mkIf (image.source != null) { serviceConfig.PrivateNetwork = true; })
        (lib.mkIf (image.source == null) {
          wants = [ "network-online.target" ];
          after = [ "network-online.target" ];
          environment = config.networking.proxy.envVars;
        })
        (lib.mkIf (image.dockerConfig != null) {
          environment.DOCKER_CONFIG = "%d";
          serviceConfig.LoadCredential = [ "config.json:${image.dockerConfig}" ];
        })
      ]
    );
in
{
  options.services.sandbox-supervisor.images = mkOption {
    default = { };
    description = "Images by name. Each is stored at boot and when it changes. One that is taken out of here stays stored.";
    type = types.attrsOf (
      types.submodule {
        options = {
          source =
            optional types.path (lib.literalExpression "pkgs.dockerTools.buildLayeredImage { name = \"tools\"; }")
              "An OCI layout, what `docker save` or `dockerTools` makes, or a root as a tar or a folder.";
          reference = optional types.str "python:3.12" "What to pull from a registry, in place of a `source`.";
          dockerConfig =
            optional types.str "/run/secrets/docker.json"
              "Docker's `config.json` with the registry's credentials. Keep it out of the Nix store.";
          org = optional types.str "acme" "The org that it belongs to. Without one, all orgs share it.";
        };
      }
    );
  };

  config = lib.mkIf cfg.enable {
    assertions = lib.mapAttrsToList (name: image: {
      assertion = (image.source == null) != (image.reference == null);
      message = "services.sandbox-supervisor: the image ${name} needs either a `source` or a `reference`.";
    }) cfg.images;

    systemd.services = lib.mapAttrs' unit cfg.images;
  };
}
