"""This machine's programs laid out as in a Nix store: each package apart, and no need of /usr."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from .service import command

_IN_GLIBC = re.compile(r"(ld-linux.*|lib(c|dl|m|pthread|rt|util))\.so")


class NixStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.references: dict[Path, set[Path]] = {}
        loader = Path(command("patchelf", "--print-interpreter", "/bin/sh").stdout.strip())
        self._host_loader = loader
        self.glibc = self.library(loader)
        self.loader = self.glibc / "lib" / loader.name
        for file in loader.resolve().parent.glob("lib*.so.?"):
            if _IN_GLIBC.match(file.name):
                self.library(file)

    def package(self, name: str, references: Iterable[Path] = ()) -> Path:
        folder = self.root / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}-{name}"
        self.references.setdefault(folder, set()).update(references)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def write(self, file: Path, text: str, mode: int = 0o755) -> Path:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)
        return file

    def library(self, file: Path) -> Path:
        """Copies a shared library, and returns its package."""
        package = self.package("glibc" if _IN_GLIBC.match(file.name) else file.name.split(".")[0])
        if not (package / "lib" / file.name).exists():
            (package / "lib").mkdir(exist_ok=True)
            shutil.copy(file, package / "lib")
        return package

    def libraries_of(self, *files: Path) -> list[Path]:
        """The packages of all that these need. A static program needs none."""
        listing = "".join(
            command(self._host_loader, "--list", f, check=False).stdout for f in files
        )
        return sorted({self.library(Path(file)) for file in re.findall(r"=> (/\S+)", listing)})

    def program(self, name: str, file: Path, at: str = "", plugins: Sequence[Path] = ()) -> Path:
        """Copies a program to bin/, or to `at`, tied to the store's loader. Returns its package."""
        libraries = self.libraries_of(file, *plugins)
        package = self.package(name, libraries)
        copy = package / (at or f"bin/{file.name}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
        if libraries:
            # Unlike RUNPATH, RPATH also serves the libraries, which saves patching each.
            search = ":".join(f"{library}/lib" for library in libraries)
            patch = ["--set-interpreter", str(self.loader), "--force-rpath", "--set-rpath", search]
            command("patchelf", *patch, copy)
        return package

    def closure(self, packages: Iterable[Path]) -> set[Path]:
        return {path for p in packages for path in (p, *self.closure(self.references[p]))}
