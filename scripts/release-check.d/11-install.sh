#!/bin/bash
# The release build, and cargo install from a copy of the sources and a git URL, stand alone.
source "$(dirname "$0")/../lib.sh"

# One target folder for all three, so that the dependencies compile once.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
work=$(mktemp -d)
# Cargo would take our crates as fresh wherever their sources lie, and a missing file would go unseen.
forget() { rm -rf "$CARGO_TARGET_DIR"/release/{.fingerprint,build}/sandbox-supervisor-*; }
trap 'rm -rf "$work"; forget' EXIT

# works BINARY: it runs a program while an empty folder covers the checkout.
# shellcheck disable=SC2016 # the inner shell expands them
works() {
    local output
    output=$(cd / && unshare --map-root-user --mount sh -c 'mount -t tmpfs none "$0" && exec "$@"' "$OLDPWD" \
        unshare --map-user=1000 --map-group=1000 "$1" run --development -- python3 -c 'print(6 * 7)')
    [[ $output == 42 ]] || die "$1 printed '$output'"
    echo "$1 works"
}

cargo build --release --locked
install -D "$CARGO_TARGET_DIR/release/sandbox-supervisor" -t "$work/built"
works "$work/built/sandbox-supervisor"

mkdir "$work/copy"
sources . | tar -c --verbatim-files-from -T - | tar -x -C "$work/copy"
forget
cargo install --locked --path "$work/copy" --root "$work/from-path"
rm -rf "$work/copy"
works "$work/from-path/bin/sandbox-supervisor"

git clone --quiet . "$work/clone"
forget
cargo install --locked --git "file://$work/clone" --rev "$(git rev-parse HEAD)" --root "$work/from-git" sandbox-supervisor
rm -rf "$work/clone"
works "$work/from-git/bin/sandbox-supervisor"
