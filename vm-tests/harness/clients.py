"""Makes the checkout's Python client importable, here and in a child.

Import this before `sandbox_supervisor`. The client needs `cryptography` and `jsonschema_rs`, which
scripts/setup installs beside the tools. The guest has Debian's first, and a copy of the second.
"""

import os
import signal
import sys

from . import machine
from .scenario import Scenario
from .service import Argv
from .waiting import wait_for

PATHS = [str(machine.REPO / "clients/python"), *filter(None, [os.environ.get("PYTHONPATH")])]
sys.path += PATHS

# For a child of `sys.executable`.
CLIENT_ENV = {"PYTHONPATH": os.pathsep.join(PATHS), "SANDBOX_SUPERVISOR_BIN": str(machine.binary())}

# Built by `scripts/test typescript-client`.
TYPESCRIPT = machine.REPO / "clients/typescript"
TYPESCRIPT_BUILD = str(TYPESCRIPT / "dist/index.js")


def assert_a_killed_client_leaves_nothing(scenario: Scenario, argv: Argv) -> None:
    """`argv` must start a private daemon, print `ready` and wait."""
    temporary = scenario.folder()
    env = {"TMPDIR": str(temporary), "HUMANWORK_SANDBOX_SUPERVISOR_SOCK": str(temporary / "none")}
    client = scenario.spawn(argv, CLIENT_ENV | env)
    wait_for(lambda: "ready" in client.log().splitlines() or not client.running(), "the client")
    scenario.assertTrue(list(temporary.glob("*/root")), client.log())
    client.signal(signal.SIGKILL)
    wait_for(lambda: not list(temporary.iterdir()), "the private daemon's folder to go")


def first_snippet(page: str, language: str) -> str:
    """The first block in that language on a page of the docs."""
    return (machine.REPO / page).read_text().split(f"```{language}\n")[1].split("```")[0]
