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


@cache
def _usr_folders() -> list[Path]:
    """What the runtimes mount at /usr. On NixOS these lie in the store."""
    runtimes = json.loads(machine.base_manifest().read_text())["runtimes"].values()
    mounts = [mount for runtime in runtimes for mount in runtime["mounts"]]
    return [Path(m["source"]) for m in mounts if m.get("target", m["source"]) == "/usr"]


def _is_there(tool: str) -> bool:
    if tool.startswith("/usr/"):
        return any((usr / tool.removeprefix("/usr/")).exists() for usr in _usr_folders())
    return os.path.exists(tool) if tool.startswith("/") else bool(shutil.which(tool))


def needs(*tools: str) -> Callable[[Any], Any]:
    """A path under /usr must be in a runtime, another path on this machine, a name on PATH."""
    missing = [tool for tool in tools if not _is_there(tool)]
    return unittest.skipIf(missing, f"needs {', '.join(missing)}")


def needs_root(target: Any) -> Any:
    return unittest.skipIf(os.geteuid() != 0, "needs root")(target)
