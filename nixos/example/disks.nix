# Two disks, so that a sandbox's writes never compete with the system's:
#
#   first   partition 1   1 GiB      mkfs.fat -F 32 -n BOOT
#           partition 2   the rest   mkfs.ext4 -L system
#   second  whole                    mkfs.xfs -L sandbox
{
  boot = {
    loader.systemd-boot.enable = true;
    initrd.availableKernelModules = [
      "virtio_blk"
      "virtio_pci"
    ];
  };

  fileSystems = {
    "/" = {
      device = "/dev/disk/by-label/system";
      fsType = "ext4";
    };
    "/boot" = {
      device = "/dev/disk/by-label/BOOT";
      fsType = "vfat";
      options = [ "umask=0077" ];
    };
  };

  services.sandbox-supervisor.dataDevice = "/dev/disk/by-label/sandbox";
}
