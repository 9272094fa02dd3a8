# A container image with the daemon, its pinned assets and the module's default runtime.
{
  dockerTools,
  nixos,
  runCommand,
  xfsprogs,
  sandbox-supervisor,
}:
let
  host = nixos {
    imports = [ ../module ];
    services.sandbox-supervisor = {
      enable = true;
      package = sandbox-supervisor;
      # A number needs no /etc/group.
      settings.socketGroup = "65532";
    };
  };
  configuration = runCommand "sandbox-supervisor-etc" { } ''
    mkdir -p $out/etc/sandbox-supervisor
    ln -s ${host.config.services.sandbox-supervisor.configFile} $out/etc/sandbox-supervisor/config.toml
    ln -s ${host.config.services.sandbox-supervisor.manifestFile} $out/etc/sandbox-supervisor/manifest.json
  '';
in
dockerTools.buildLayeredImage {
  name = "sandbox-supervisor";
  tag = sandbox-supervisor.version;
  contents = [
    configuration
    dockerTools.caCertificates
    sandbox-supervisor
    sandbox-supervisor.bubblewrap
    xfsprogs
  ];
  extraCommands = "mkdir -m 1777 tmp";
  config = {
    Entrypoint = [ "sandbox-supervisor" ];
    Cmd = [ "serve" ];
    Env = [ "PATH=/bin" ];
  };
}
