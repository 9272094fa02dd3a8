# The command for a machine without the module. It brings the default profile's runtime: NixOS has no /usr.
{
  lib,
  makeBinaryWrapper,
  nixos,
  runCommand,
  sandbox-supervisor,
}:
let
  inherit ((nixos ../module).config.services.sandbox-supervisor) manifestFile;
in
runCommand "${sandbox-supervisor.name}-standalone"
  {
    inherit (sandbox-supervisor) passthru;
    meta = { inherit (sandbox-supervisor.meta) description mainProgram; };
    nativeBuildInputs = [ makeBinaryWrapper ];
  }
  ''
    makeWrapper ${lib.getExe sandbox-supervisor} $out/bin/sandbox-supervisor \
      --set-default HUMANWORK_SANDBOX_DEFAULT_MANIFEST ${manifestFile}
    ln -s ${sandbox-supervisor}/share $out/share
  ''
