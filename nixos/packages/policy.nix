{ stdenvNoCC }:
stdenvNoCC.mkDerivation {
  pname = "sandbox-supervisor-policy";
  inherit ((fromTOML (builtins.readFile ../../Cargo.toml)).workspace.package) version;

  src = import ./source.nix [ "policy" ];

  installPhase = ''
    mkdir -p "$out/share"
    cp -r policy "$out/share/sandbox-supervisor"
  '';

  meta.description = "The operation manifest, the seccomp lists and the protocol's schema";
}
