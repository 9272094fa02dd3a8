#!/bin/bash
# Each Nix package's build steps work by hand: offline, on its filtered source alone.
#
# usage: [PROFILE=dev] [TARGET=FOLDER] scripts/release-check.d/30-nix-build-steps.sh [PACKAGE...]
#
# The steps come from nixos/packages, and the tools from this machine. A release build of the daemon
# takes ten minutes of one core; PROFILE and a TARGET that is already warm make it a quick check.
source "$(dirname "$0")/../lib.sh"
needs nix-instantiate jq meson ninja bwrap setpriv
((EUID == 0)) || skip "needs root, to check as another user"

work=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
export NIX_BUILD_CORES TMPDIR=$work
NIX_BUILD_CORES=$(nproc)

recipes=$(nix-instantiate --store "$work/nix" --eval --strict --json --read-write-mode --option build-users-group "" \
    --argstr outputs "$work/out" vm-tests/nixos/recipes.nix)

field() { jq -r --arg package "$package" ".[\$package] | $1" <<<"$recipes"; }
offline() { unshare --net bash -euo pipefail -c "$1"; }
unpack() { cp -r --no-preserve=mode "$work/nix$(field .src)/." .; }

build_bubblewrap() {
    # Debian's source package holds the upstream archive.
    local apt=(-qq -o "Dir::Etc::sourcelist=$PWD/sources.list" -o Dir::Etc::sourceparts=/dev/null
        -o "Dir::State::lists=$PWD/lists" -o "Dir::Cache=$PWD" -o APT::Sandbox::User=root) mirror suite version
    mkdir -p lists/partial
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Origin: Debian' 'Identifier: Packages' | sort -u |
        while read -r mirror suite; do echo "deb-src $mirror $suite main"; done >sources.list
    apt-get "${apt[@]}" update
    version=$(apt-cache "${apt[@]}" showsrc bubblewrap | sed -n "s/^Version: \($(field .version)-.*\)/\1/p" | sed -n 1p)
    [[ $version ]] || skip "apt has no source of bubblewrap $(field .version)"
    # Only the archive is needed, and its hash is the judge of that.
    apt-get "${apt[@]}" source --download-only --tar-only "bubblewrap=$version" || true
    echo "$(field .src.sha256) $(echo ./*.orig.tar.xz)" | sha256sum --check
    tar -xf ./*.orig.tar.xz --strip-components=1
    # The first three options are those of nixpkgs's meson hook.
    offline "meson setup build --prefix=$out --buildtype=plain -Dauto_features=enabled $(field '.mesonFlags | join(" ")')
        meson install -C build
        $(field .installCheckPhase)"
}

build_programs() {
    unpack
    export -f zig
    export ZIG_VERSION
    offline "$(field '[.configurePhase, .buildPhase, .checkPhase, .installPhase] | add')"
}

build_policy() {
    unpack
    offline "$(field .installPhase)"
}

# As Nix's build sandbox has it: an ordinary user, /bin/sh, no /usr and no new namespace.
# shellcheck disable=SC2317 # an exported function
as_nix_builder() {
    setpriv --reuid 65534 --regid 65534 --clear-groups bwrap --unshare-all --unshare-user --disable-userns \
        --ro-bind /usr/lib /lib --ro-bind-try /usr/lib64 /lib64 --ro-bind /bin/sh /bin/sh --proc /proc --dev /dev \
        --tmpfs /tmp --ro-bind "$PWD" "$PWD" --clearenv --setenv HOME /homeless-shelter "$@"
}

build_supervisor() {
    local tests test profile=${PROFILE:-$(field .buildType)} cargo
    cargo vendor --locked --quiet --manifest-path "$checkout/Cargo.toml" --respect-source-config "$work/vendor" >/dev/null
    unpack
    # shellcheck disable=SC2046 # assignments without spaces
    export CARGO_TARGET_DIR=${TARGET:-$work/target} $(field '.env | to_entries[] | "\(.key)=\(.value)"')
    # Resolving against the vendored crates shows that they are enough; a warm TARGET knows them by another path.
    cargo="cargo --offline --config 'source.crates-io.replace-with=\"v\"' --config 'source.v.directory=\"$work/vendor\"'"
    offline "CARGO_HOME=$work/empty $cargo metadata --locked --format-version 1 >/dev/null"
    [[ ! ${TARGET-} ]] || cargo="cargo --offline"
    offline "ZIG=/nonexistent $cargo build --locked --profile $profile"
    tests=$(offline "$cargo test --locked --profile $profile --no-run --message-format json $(field '.cargoTestFlags | join(" ")')" |
        jq -r '.executable // empty')
    [[ $tests ]] || die "no unit test was built"
    while read -r test; do
        install "$test" unit-tests
        as_nix_builder ./unit-tests --quiet </dev/null
    done <<<"$tests"
    install -D -t "$out/bin" "$CARGO_TARGET_DIR/${profile/dev/debug}/sandbox-supervisor"
    # shellcheck disable=SC2016 # the inner shell expands it
    offline 'installShellCompletion() { for file; do test -s "$file"; done; }
        installManPage() { installShellCompletion "$@"; }
        '"$(field .postInstall)"
}

checkout=$PWD
(($#)) || set -- bubblewrap programs policy supervisor
for package; do
    say "building $package"
    mkdir "$work/$package"
    (cd "$work/$package" && export out=$work/out/$package && "build_$package")
done
