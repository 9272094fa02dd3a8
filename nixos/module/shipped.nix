# The packages of each profile in policy/operation-manifest.json, which gives the rest of it.
pkgs:
let
  tools = [
    pkgs.diffutils
    pkgs.findutils
    pkgs.gawk
    pkgs.gnugrep
    pkgs.gnused
    pkgs.gnutar
    pkgs.gzip
  ];
  compilers = [
    pkgs.gcc
    pkgs.gnumake
  ];
  fonts = pkgs.makeFontsConf {
    fontDirectories = [
      pkgs.dejavu_fonts
      pkgs.liberation_ttf
    ];
    impureFontDirectories = [ ];
    includes = [ "${pkgs.fontconfig.out}/etc/fonts/conf.d" ];
  };
  # Wheels and Node's addons come ready built, for other distributions.
  libraries = [ pkgs.zlib ];
  pythonWith = names: pkgs.python3.withPackages (python: map (name: python.${name}) names);
  build = {
    packages =
      tools
      ++ compilers
      ++ [
        pkgs.gitMinimal
        pkgs.nodejs
        (pythonWith [ "pip" ])
      ];
    inherit libraries;
  };
in
{
  default.packages = tools ++ [ pkgs.python3 ];
  python = {
    packages = tools ++ [
      (pythonWith [
        "matplotlib"
        "numpy"
        "pip"
      ])
    ];
    inherit libraries;
  };
  node = {
    packages = tools ++ [ pkgs.nodejs ];
    inherit libraries;
  };
  java.packages = tools ++ [ pkgs.jdk_headless ];
  inherit build;
  agent = build;
  # What `build` compiled names the compiler's own C and C++ libraries.
  judge.packages = tools ++ compilers ++ [ pkgs.python3 ];
  browser = {
    packages = [ pkgs.chromium ];
    environment.FONTCONFIG_FILE = "${fonts}";
  };
}
