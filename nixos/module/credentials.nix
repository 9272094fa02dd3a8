lib:
lib.mkOption {
  type = lib.types.attrsOf lib.types.str;
  default = { };
  example = {
    tls-key = "/var/lib/secrets/sandbox.key";
  };
  description = "Files that only root can read, which systemd hands to the service under these names.";
}
