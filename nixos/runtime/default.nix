# The manifest for a set of the module's profiles. Each profile gets a runtime of its own name.
{
  lib,
  stdenv,
  bashNonInteractive,
  closureInfo,
  coreutils,
  python3,
  runCommand,
  runtimeShell,
  tzdata,
  writeText,
  zlib,
}:
profiles:
let
  builtIn = lib.importJSON ../../policy/operation-manifest.json;

  # What a wheel may expect of its host, besides the C library.
  standardLibraries = [
    stdenv.cc.cc
    zlib
  ];

  runtimeOf =
    name: profile:
    let
      # These two give /bin/sh and /usr/bin/env.
      packages = map lib.getBin (
        profile.packages
        ++ [
          bashNonInteractive
          coreutils
        ]
      );
      libraries = lib.optionals (profile.libraries != [ ]) (
        map lib.getLib (profile.libraries ++ standardLibraries)
      );
      # A store path in a variable or a helper is mounted too.
      mentioned = writeText "sandbox-profile-${name}" (
        builtins.toJSON { inherit (profile) environment helpers; }
      );
      rootPaths =
        packages
        ++ libraries
        ++ [
          mentioned
          tzdata
        ];
    in
    {
      inherit packages libraries;
      inherit (profile) mounts helpers;
      closure = "${closureInfo { inherit rootPaths; }}/store-paths";
      zoneinfo = "${tzdata}/share/zoneinfo";
      loader = stdenv.cc.bintools.dynamicLinker;
      usualHelpers = builtins.zipAttrsWith (_: lib.concatLists) (
        lib.catAttrs "helpers" (lib.attrValues builtIn.runtimes)
        ++ [
          # The shell that packages name in place of /bin/sh, which `packages` may have replaced.
          { "/usr/bin/sh" = [ runtimeShell ]; }
        ]
      );
    };

  entryOf =
    name: profile:
    removeAttrs (lib.filterAttrs (_: value: value != null) profile) [
      "enable"
      "helpers"
      "libraries"
      "mounts"
      "packages"
    ]
    // {
      runtime = name;
      # Written out, so that the manifest's hash covers them.
      limits = lib.importJSON ../../policy/limit-defaults.json // profile.limits;
    };

  draft = builtIn // {
    runtimes = lib.mapAttrs runtimeOf profiles;
    profiles = lib.mapAttrs entryOf profiles;
  };
in
runCommand "sandbox-supervisor-manifest" { nativeBuildInputs = [ python3 ]; } ''
  python3 ${./manifest.py} ${writeText "sandbox-manifest-draft.json" (builtins.toJSON draft)} $out
''
