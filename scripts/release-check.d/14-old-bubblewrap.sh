#!/bin/bash
# Where the system's bubblewrap is old, scripts/setup installs the pinned one, and a systemd unit finds that.
source "$(dirname "$0")/../lib.sh"
((EUID == 0)) || skip "it needs root"
cargo build --locked --all-features

work=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$work"' EXIT
cp -a /usr/local/bin "$work/bin"
rm -f "$work/bin/bwrap"
printf '#!/bin/sh\necho bubblewrap 0.6.1\n' | install /dev/stdin "$work/old"

# shellcheck disable=SC2016 # the inner shell expands them
health=$(unshare --mount bash -ec '
    mount --bind "$0/bin" /usr/local/bin && mount --bind "$0/old" /usr/bin/bwrap
    scripts/setup >&2
    env -i PATH="$1" "$2" health --json --socket "$0/none" || true' \
    "$work" "$SYSTEM_PATH" "${CARGO_TARGET_DIR:-target}/debug/sandbox-supervisor")
grep -qF "/usr/local/bin/bwrap is bubblewrap $BWRAP_VERSION" <<<"$health" || die "health says: $health"
grep -qF "one was built, read back, run" <<<"$health" || die "it built no sandbox: $health"
