"""What the scenarios know about the machine they run on. Variables override every path."""

import os
import shutil
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
REPO = TESTS.parent
# Where scripts/setup puts tools from PyPI and conda-forge.
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sandbox-supervisor"
TOOLS_PYTHON = TOOLS / "python/bin/python"
TOOLS_PACKAGES = TOOLS / f"python/lib/python3.{sys.version_info.minor}/site-packages"


def production() -> bool:
    """True on a disposable GO host (the guest, a NixOS test), false in development mode."""
    return os.environ.get("SANDBOX_TEST_MODE") == "production"


def binary() -> Path:
    """The program under test: $SANDBOX_SUPERVISOR_BIN, else the debug build, else PATH's."""
    if named := os.environ.get("SANDBOX_SUPERVISOR_BIN"):
        return Path(named).absolute()
    built = Path(os.environ.get("CARGO_TARGET_DIR", REPO / "target")) / "debug/sandbox-supervisor"
    if built.exists():
        return built.absolute()
    if found := shutil.which("sandbox-supervisor"):
        return Path(found)
    raise FileNotFoundError("no sandbox-supervisor: run `cargo build --all-features`")


def base_manifest() -> Path:
    """The manifest that fixtures start from."""
    return Path(os.environ.get("SANDBOX_TEST_MANIFEST", REPO / "policy/operation-manifest.json"))


def units() -> Path:
    """The folder of rendered systemd units that production fixtures run under."""
    return Path(os.environ.get("SANDBOX_TEST_UNITS", REPO / "deploy/systemd"))


def quota_disk() -> Path:
    """In production mode, a folder on XFS with project quotas."""
    return Path(os.environ.get("SANDBOX_TEST_QUOTA_DISK", "/var/lib/sandbox"))


def plain_disk() -> Path:
    """A folder on a disk without quotas. In production, one that `PrivateTmp` does not hide."""
    default = "/var/lib/sandbox-tests" if production() else "/var/tmp"
    folder = Path(os.environ.get("SANDBOX_TEST_PLAIN_DISK", default))
    folder.mkdir(exist_ok=True)
    return folder
