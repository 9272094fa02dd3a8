# The host's fixed rules for proxy-only. The daemon adds stricter ones for each lease; these hold even
# without them. Builtins only, like units.nix.
let
  links = "sbx*";
  toProxy = ''iifname "${links}" meta nfproto ipv4 tcp dport 13128 accept'';
in
{
  inherit links;

  # For the host firewall's input chain, whose drop an accept in another table does not override.
  inputRule = toProxy;

  table = ''
    chain input {
      type filter hook input priority -10; policy accept;
      ${toProxy}
      iifname "${links}" drop
    }
    chain forward {
      type filter hook forward priority -10; policy accept;
      iifname "${links}" drop
      oifname "${links}" drop
    }
  '';
}
