# Releases before 0.12.0 follow symlinks while they set a sandbox up, so the daemon refuses them.
{
  stdenv,
  fetchurl,
  meson,
  ninja,
  pkg-config,
  libcap,
  lib,
}:
let
  version = "0.12.0";
in
stdenv.mkDerivation {
  pname = "bubblewrap";
  inherit version;

  src = fetchurl {
    url = "https://github.com/containers/bubblewrap/releases/download/v${version}/bubblewrap-${version}.tar.xz";
    sha256 = "9760d007363e3abba7c747489910f9f82d9fca53ba3bd3282e396fa3c97a3314";
  };

  nativeBuildInputs = [
    meson
    ninja
    pkg-config
  ];
  buildInputs = [ libcap ];

  mesonFlags = [
    "-Dbash_completion=disabled"
    "-Dman=disabled"
    "-Dselinux=disabled"
    "-Dtests=false"
    "-Dzsh_completion=disabled"
  ];

  doInstallCheck = true;
  installCheckPhase = ''
    [[ $("$out/bin/bwrap" --version) == "bubblewrap ${version}" ]]
  '';

  meta = {
    description = "Unprivileged sandboxing tool";
    homepage = "https://github.com/containers/bubblewrap";
    license = lib.licenses.lgpl2Plus;
    platforms = lib.platforms.linux;
    mainProgram = "bwrap";
  };
}
