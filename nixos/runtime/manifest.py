"""Turns lists of Nix packages into a manifest's runtimes.

usage: manifest.py DRAFT OUT

DRAFT is a manifest whose runtimes have, besides what a runtime may hold:

  closure      a file that lists the store paths to mount
  packages     the packages whose programs get a link in /usr/bin; the first of a name wins
  libraries    the packages whose shared libraries get a link in /usr/lib
  loader       with `libraries`, the C library's dynamic loader
  zoneinfo     optionally, the folder of time zones, which gets a link at /usr/share/zoneinfo
  usualHelpers ties from another distribution, kept where this runtime has both ends

It writes OUT/manifest.json, and for each runtime the folder that is mounted at /usr.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
USR = Path("/usr")
# Where a program that was not built by Nix looks for its loader.
STANDARD_LOADER_FOLDERS = {"ld-linux-x86-64.so.2": "/lib64", "ld-linux-aarch64.so.1": "/lib"}
SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
THROUGH_ENV = re.compile(rb"#! *\S*/env +(?:-S +)?(\S+)")
# nixpkgs's compiled wrappers carry the command that made them.
COMPILED_WRAPPER = b"makeCWrapper"
WRAPPER_MAX_BYTES = 1 << 20


def is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK) and not SHARED_LIBRARY.search(path.name)


def programs_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("[!.]*")) if is_program(path)]


def link_all(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for file in files:
        if not (folder / file.name).is_symlink():
            (folder / file.name).symlink_to(file)


class Runtime:
    """A closure as a sandbox sees it. Paths in the store are the same inside and outside."""

    def __init__(self, closure: list[Path], usr: Path) -> None:
        self.closure, self.usr = set(closure), usr
        self.store = closure[0].parent
        self.mention = re.compile(
            re.escape(bytes(self.store)) + rb"/[\w.+?=/@-]+|(?<![\w./}-])(?:/usr)?/bin/[\w.+-]+"
        )

    def package_of(self, path: Path) -> Path | None:
        return next((folder for folder in (path, *path.parents) if folder in self.closure), None)

    def resolve(self, name: str | Path) -> Path | None:
        """The file or folder that a path in the sandbox leads to, if there is one."""
        path = Path(name)
        if path.is_relative_to("/bin"):
            path = USR / path.relative_to("/")
        if path.is_relative_to(USR):
            path = self.usr / path.relative_to(USR)
        path = Path(os.path.realpath(path))
        return path if self.package_of(path) and path.exists() else None

    def named_by(self, wrapper: Path, seen: set[Path]) -> Iterator[Path]:
        """The programs that a wrapper names, puts on PATH, or leaves to a file that it sources."""
        text = wrapper.read_bytes()
        names = [os.fsdecode(name) for name in self.mention.findall(text)]
        if interpreter := THROUGH_ENV.match(text):
            names.append(f"/usr/bin/{os.fsdecode(interpreter[1])}")
        for path in filter(None, map(self.resolve, names)):
            if path.is_dir():
                yield from programs_in(path) if path.name == "bin" else ()
            elif is_program(path):
                yield path
            elif path.suffix in (".sh", ".bash") and path not in seen:
                seen.add(path)
                yield from self.named_by(path, seen)

    def started_by(self, program: Path) -> set[Path]:
        """What a program cannot work without: what it wraps, and its package's private programs."""
        found: list[Path] = []
        with program.open("rb") as file:
            start = file.read(WRAPPER_MAX_BYTES)
        is_small = len(start) < WRAPPER_MAX_BYTES
        if start.startswith(b"#!") or (is_small and COMPILED_WRAPPER in start):
            found += self.named_by(program, set())
        if package := self.package_of(program):
            found += filter(is_program, package.glob("libexec/**/*"))
        # A JDK starts every child through this.
        found += filter(is_program, program.parent.parent.glob("lib/jspawnhelper"))
        return set(filter(None, map(self.resolve, found))) - {program}

    def helpers(self, given: Json, usual: Json) -> dict[str, list[str]]:
        ties: dict[str, set[str]] = {name: set(tied) for name, tied in given.items()}
        for name, tied in usual.items():
            if self.resolve(name):
                ties.setdefault(name, set()).update(filter(self.resolve, tied))
        roots = [
            *map(str, programs_in(self.usr / "bin")),
            *(path for tied in ties.values() for path in tied),
        ]
        pending = {path for path in map(self.resolve, roots) if path and is_program(path)}
        done: set[Path] = set()
        while pending:
            done.add(program := pending.pop())
            started = self.started_by(program)
            ties.setdefault(str(program), set()).update(map(str, started))
            pending |= started - done
        return {name: sorted(tied) for name, tied in ties.items() if tied}


def complete(draft: Json, usr: Path) -> Json:
    closure = sorted(map(Path, Path(draft["closure"]).read_text().split()))
    link_all(
        (p for package in draft["packages"] for p in programs_in(Path(package, "bin"))), usr / "bin"
    )
    # A store path may itself be a link, which a mount would follow.
    symlinks = {str(path): os.readlink(path) for path in closure if path.is_symlink()}
    symlinks["/bin"] = "usr/bin"
    mounts = [{"source": str(path)} for path in closure if not path.is_symlink()]
    environment = {}
    if draft["libraries"]:
        files = (
            file for package in draft["libraries"] for file in sorted(Path(package).glob("lib/*"))
        )
        link_all((file for file in files if SHARED_LIBRARY.search(file.name)), usr / "lib")
        loader = Path(draft["loader"])
        symlinks[f"{STANDARD_LOADER_FOLDERS[loader.name]}/{loader.name}"] = str(loader)
        environment["LD_LIBRARY_PATH"] = "/usr/lib"
    if "zoneinfo" in draft:
        link_all([Path(draft["zoneinfo"])], usr / "share")
        environment["TZDIR"] = "/usr/share/zoneinfo"
    loaders = {str(file.resolve()) for path in closure for file in path.glob("lib/ld-linux*.so*")}
    return {
        "mounts": [*mounts, {"source": str(usr), "target": "/usr"}, *draft["mounts"]],
        "symlinks": symlinks,
        "etc": ["protocols", "services"],
        "loaders": sorted(loaders),
        "helpers": Runtime(closure, usr).helpers(draft["helpers"], draft["usualHelpers"]),
        "path": ["/usr/bin"],
        "environment": environment,
    }


def main(draft: Path, out: Path) -> None:
    manifest = json.loads(draft.read_text())
    runtimes = manifest["runtimes"]
    for name in runtimes:
        runtimes[name] = complete(runtimes[name], out / "runtimes" / name / "usr")
    (out / "manifest.json").write_text(json.dumps(manifest, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
