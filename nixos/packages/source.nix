# The named files and folders of the repository, so that a change elsewhere rebuilds nothing.
paths:
let
  root = toString ../..;
  isWithin =
    folder: path: builtins.substring 0 (builtins.stringLength folder + 1) "${path}/" == "${folder}/";
  leadsTo = path: wanted: isWithin "${root}/${wanted}" path || isWithin path "${root}/${wanted}";
in
builtins.path {
  name = "source";
  path = ../..;
  filter = path: _: baseNameOf path != "__pycache__" && builtins.any (leadsTo path) paths;
}
