#!/bin/bash
# On a fresh Debian 12, an ordinary user with sudo gets through scripts/quickstart.
source "$(dirname "$0")/../lib.sh"

root=$(mktemp -d -p /var/tmp)
trap 'as_root rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
as_root vm-tests/guest --bootstrap "$root" --variant=minbase --include=sudo,ca-certificates

# The new system reaches the registries as this one does.
for file in /etc/{hosts,resolv.conf,pip.conf,ssl/certs/ca-certificates.crt} /usr/local/share/ca-certificates; do
    [[ ! -e $file ]] || as_root cp -rLT --remove-destination "$file" "$root$file"
done
as_root chroot "$root" useradd --create-home newcomer
echo 'newcomer ALL=(ALL) NOPASSWD: ALL' | as_root tee "$root/etc/sudoers.d/newcomer" >/dev/null
sources . | tar -c --files-from - | as_root chroot --userspec newcomer:newcomer "$root" \
    tar -x -C /home/newcomer --one-top-level=checkout

# The kernel refuses user namespaces in a chroot, hence pivot_root.
# shellcheck disable=SC2016 # the inner shell expands them
output=$(as_root unshare --mount --pid --fork bash -ec '
    mount --bind "$0" "$0" && cd "$0"
    mount -t proc proc proc && mount --rbind /dev dev && mount --rbind /sys sys
    pivot_root . mnt && umount -l /mnt
    exec env -i su - newcomer -c "cd checkout && $1"' "$root" \
    'scripts/quickstart && scripts/setup && cargo build --release' | tee >(cat >&2))
grep -qxF '6 * 7 = 42' <<<"$output"
