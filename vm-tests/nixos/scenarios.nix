# What the QEMU guest offers the scenarios, on NixOS: they start daemons of their own under the module's unit.
{
  config,
  lib,
  pkgs,
  packages,
  ...
}:
let
  cfg = config.services.sandbox-supervisor;
  shipped = import ../../nixos/module/shipped.nix pkgs;

  tools = [
    pkgs.curl
    pkgs.file
    pkgs.gcc
    pkgs.getent
    pkgs.gitMinimal
    pkgs.glibc.bin # ldd
    pkgs.gnumake
    pkgs.jdk_headless
    pkgs.jq
    pkgs.nodejs
    pkgs.openssl
    pkgs.perl
    pkgs.procps
    (pkgs.python3.withPackages (python: [
      python.cryptography
      python.jsonschema-rs
      python.matplotlib
      python.numpy
      python.pip
      python.pytest
      python.pytest-timeout
    ]))
    pkgs.sqlite
    pkgs.util-linux
    pkgs.which
    pkgs.xz
  ];

  # As in the guest, the profiles share a runtime named `host`, and a scenario chooses the certificates.
  manifest = pkgs.runCommand "scenarios-manifest.json" { nativeBuildInputs = [ pkgs.jq ]; } ''
    jq '.runtimes |= {host: .default, browser}
      | (.profiles[] | select(.runtime != "browser") | .runtime) = "host"
      | del(.profiles[].environment.NIX_SSL_CERT_FILE)' ${cfg.manifestFile} >$out
  '';

  # Any other skip fails the check.
  expectedSkips = [
    "test_deployment.py" # installs Debian's units by hand
    "test_nix_runtime.py" # imitates a store with Debian's Python
  ];

  runScenarios = pkgs.writeShellScriptBin "run-scenarios" ''
    export SANDBOX_SUPERVISOR_BIN=${lib.getExe (cfg.package.override { withTestControls = true; })}
    export SANDBOX_TEST_MANIFEST=${manifest}
    export SANDBOX_TEST_UNITS=/etc/systemd/system
    export SANDBOX_TEST_MODE=production
    cd ${../..}
    exec python3 -B -m pytest vm-tests/scenarios --no-skips \
      ${lib.concatMapStringsSep " " (pattern: "--may-skip=${pattern}") expectedSkips} "$@"
  '';
in
{
  services.sandbox-supervisor = {
    browser.enable = true;
    gates.enable = false;
    gateway.enable = true;
    worker.enable = true;
    profiles = builtins.mapAttrs (_: _: { }) shipped // {
      default.packages = tools ++ shipped.default.packages;
    };
  };

  # The copies that the scenarios start are the only daemons.
  systemd.services =
    lib.genAttrs [ "sandbox-gateway" "sandbox-supervisor" "sandbox-supervisor-proxy" "sandbox-worker" ]
      (_: {
        wantedBy = lib.mkForce [ ];
        wants = lib.mkForce [ ];
      });

  # The controls must see a connection succeed where the daemon's own rules are missing.
  networking = {
    firewall.enable = false;
    nftables.tables.sandbox-supervisor.enable = false;
  };

  environment.systemPackages = tools ++ [
    packages.bubblewrap
    pkgs.e2fsprogs
    pkgs.nftables
    runScenarios
  ];

  virtualisation = {
    emptyDiskImages = [
      {
        size = 16384;
        driveConfig.deviceExtraOpts.serial = "sandbox";
      }
    ];
    fileSystems."/var/lib/sandbox" = {
      device = "/dev/disk/by-id/virtio-sandbox";
      fsType = "xfs";
      options = [ "prjquota" ];
      autoFormat = true;
    };
  };
}
