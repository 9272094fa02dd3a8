"""Skips for a machine that lacks something. Each fits a method or a whole class."""

import json
import os
import shutil
import unittest
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from . import machine
from .service import command


@cache
def _usr_folders() -> list[Path]:
    """What the runtimes mount at /usr. On NixOS these lie in the store."""
    runtimes = json.loads(machine.base_manifest().read_text())["runtimes"].values()
    mounts = [mount for runtime in runtimes for mount in runtime["mounts"]]
    return [Path(m["source"]) for m in mounts if m.get("target", m["source"]) == "/usr"]


def _has_module(python: Path, name: str) -> bool:
    find = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({name!r}))"
    return python.exists() and command(python, "-I", "-c", find, check=False).returncode == 0


@cache
def _is_there(tool: str) -> bool:
    if tool.startswith("python3:"):
        name = tool.removeprefix("python3:")
        return any(_has_module(usr / "bin/python3", name) for usr in _usr_folders())
    if tool.startswith("/usr/"):
        return any((usr / tool.removeprefix("/usr/")).exists() for usr in _usr_folders())
    return os.path.exists(tool) if tool.startswith("/") else bool(shutil.which(tool))


def needs(*tools: str) -> Callable[[Any], Any]:
    """A runtime must have a path under /usr or `python3:MODULE`, and this machine any other."""
    missing = [tool for tool in tools if not _is_there(tool)]
    return unittest.skipIf(missing, f"needs {', '.join(missing)}")


def needs_root(target: Any) -> Any:
    return unittest.skipIf(os.geteuid() != 0, "needs root")(target)
