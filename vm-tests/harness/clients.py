"""Makes the checkout's Python client importable, here and in a child.

Import this before `sandbox_supervisor`. The client needs `cryptography`: the guest has Debian's,
and on the host scripts/setup installs it beside the tools.
"""

import importlib.util
import os
import sys

from . import machine

_TOOLS = f"python/lib/python3.{sys.version_info.minor}/site-packages"
PATHS = [str(machine.REPO / "clients/python")]
if importlib.util.find_spec("cryptography") is None:
    PATHS.append(str(machine.TOOLS / _TOOLS))
sys.path += PATHS

# For a child of `sys.executable`.
CLIENT_ENV = {"PYTHONPATH": os.pathsep.join(PATHS), "SANDBOX_SUPERVISOR_BIN": str(machine.binary())}
