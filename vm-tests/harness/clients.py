"""Makes the checkout's Python client importable, here and in a child.

Import this before `sandbox_supervisor`. The client needs `cryptography`: the guest has Debian's,
and on the host scripts/setup installs it beside the tools.
"""

import importlib.util
import os
import sys

from . import machine

_TOOLS_PACKAGES = machine.TOOLS / f"python/lib/python3.{sys.version_info.minor}/site-packages"
PATHS = [str(machine.REPO / "clients/python")]
if importlib.util.find_spec("cryptography") is None:
    PATHS.append(str(_TOOLS_PACKAGES))
sys.path += PATHS

# For a child of `sys.executable`.
CLIENT_ENV = {"PYTHONPATH": os.pathsep.join(PATHS), "SANDBOX_SUPERVISOR_BIN": str(machine.binary())}

# Built by `scripts/test typescript-client`.
TYPESCRIPT = machine.REPO / "clients/typescript"
TYPESCRIPT_BUILD = str(TYPESCRIPT / "dist/index.js")


def first_snippet(page: str, language: str) -> str:
    """The first block in that language on a page of the docs."""
    return (machine.REPO / page).read_text().split(f"```{language}\n")[1].split("```")[0]
