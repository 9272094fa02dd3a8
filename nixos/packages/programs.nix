# A derivation of their own, because Zig's setup hook would take over the daemon's build phases.
{
  stdenvNoCC,
  zig_0_15,
  withTestControls ? false,
}:
stdenvNoCC.mkDerivation {
  pname = "sandbox-supervisor-programs";
  inherit ((fromTOML (builtins.readFile ../../Cargo.toml)).workspace.package) version;

  src = import ./source.nix [ "capability-shell" ];

  nativeBuildInputs = [ zig_0_15 ];

  configurePhase = ''
    cd capability-shell
    export ZIG_GLOBAL_CACHE_DIR=$TMPDIR/zig-cache
  '';
  buildPhase = ''
    zig build -j"$NIX_BUILD_CORES" -Dtarget=${stdenvNoCC.hostPlatform.parsed.cpu.name}-linux --prefix built${if withTestControls then " -Dcontrols" else ""}
  '';
  doCheck = true;
  checkPhase = ''
    zig build test -j"$NIX_BUILD_CORES"
  '';
  installPhase = ''
    install -D -t "$out/bin" built/bin/*
  '';
  # They are static, and are pinned as Zig wrote them.
  dontFixup = true;

  meta.description = "The static programs that run inside a sandbox";
}
