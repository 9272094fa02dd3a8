# The systemd units, in the shape of NixOS's `systemd.services`. The module uses them as they are, and
# deploy.nix renders them for other distributions. Builtins only, so that rendering needs no nixpkgs.
{ program, config }:
{
  slice = {
    description = "Sandbox Supervisor and its sandboxes";
    # Each sandbox has a limit of its own. This one keeps their sum from starving the host.
    sliceConfig.MemoryMax = "90%";
  };

  supervisor =
    { drainSeconds ? 20 }:
    {
      description = "Sandbox Supervisor";
      wantedBy = [ "multi-user.target" ];
      serviceConfig = {
        Type = "notify";
        ExecStart = "${program} serve --config ${config}";
        Restart = "on-failure";
        Slice = "sandbox-supervisor.slice";
        Delegate = true;
        # SIGTERM goes to the daemon alone, which lets running operations finish.
        KillMode = "mixed";
        TimeoutStopSec = drainSeconds + 40;
        # A sandbox that passes its memory limit is no reason to stop the daemon.
        OOMPolicy = "continue";
        TasksMax = "infinity";
        LimitNOFILE = 1048576;
        LimitCORE = "0:infinity";

        StateDirectory = "sandbox-supervisor";
        StateDirectoryMode = "0711";
        RuntimeDirectory = "sandbox-supervisor";
        RuntimeDirectoryPreserve = true;

        # Nothing here installs a seccomp filter: payloads would inherit it, and the evidence would not
        # show it. RestrictNamespaces, RestrictSUIDSGID, ProcSubset, ProtectHostname, ProtectControlGroups,
        # ProtectKernelTunables and ProtectKernelLogs each keep a sandbox from being built.
        CapabilityBoundingSet = [
          "CAP_CHOWN"
          "CAP_DAC_OVERRIDE"
          "CAP_FOWNER"
          "CAP_KILL"
          "CAP_SETGID"
          "CAP_SETUID"
          "CAP_SYS_ADMIN"
          "CAP_SYS_PTRACE"
        ];
        NoNewPrivileges = true;
        PrivateTmp = true;
        ProtectHome = true;
        ProtectProc = "invisible";
        ProtectSystem = "strict";
      };
    };

  # Added to the supervisor's unit.
  proxyOnly.serviceConfig.CapabilityBoundingSet = [ "CAP_NET_ADMIN" ];
}
