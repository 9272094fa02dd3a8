# The files of deploy/systemd, by name. scripts/render-units writes them.
{
  program ? "/usr/local/bin/sandbox-supervisor",
}:
let
  inherit (builtins)
    attrNames
    concatLists
    concatStringsSep
    isBool
    isList
    ;

  units = import ./units.nix {
    inherit program;
    config = "/etc/sandbox-supervisor/config.toml";
  };

  file =
    lines:
    concatStringsSep "\n" ([ "# Written by scripts/render-units from nixos/. Edit those files." ] ++ lines)
    + "\n";

  # As on NixOS, a list repeats its key.
  setting =
    key: value:
    if isList value then
      concatLists (map (setting key) value)
    else if isBool value then
      [ "${key}=${if value then "yes" else "no"}" ]
    else
      [ "${key}=${toString value}" ];

  section =
    name: settings:
    let
      lines = concatLists (map (key: setting key settings.${key}) (attrNames settings));
    in
    if lines == [ ] then [ ] else [ "\n[${name}]" ] ++ lines;

  # No `...`: an attribute that is not rendered must not go unnoticed.
  unit =
    {
      description ? [ ],
      after ? [ ],
      wants ? [ ],
      wantedBy ? [ ],
      serviceConfig ? { },
      sliceConfig ? { },
    }:
    file (
      section "Unit" {
        Description = description;
        After = after;
        Wants = wants;
      }
      ++ section "Service" serviceConfig
      ++ section "Slice" sliceConfig
      ++ section "Install" { WantedBy = wantedBy; }
    );
in
{
  "sandbox-supervisor.service" = unit (units.supervisor { });
  "sandbox-supervisor.slice" = unit units.slice;
  "proxy-only.conf" = unit units.proxyOnly;
  "sysusers.conf" = file [ "g sandbox-supervisor -" ];
  "config.toml" = file [ ''socketGroup = "sandbox-supervisor"'' ];
}
