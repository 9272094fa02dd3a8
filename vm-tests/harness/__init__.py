"""The scenario library: standard Python only, so that it runs in any guest. See docs/testing.md."""

from . import kernel, machine
from .api import OPS, Api, Response, in_background, run_path
from .dispatch import ORG, artifact_read, artifact_write, bash, dispatch, exec_argv, fresh, python
from .marks import deadline, guest_only, host_only, needs, needs_root, slow, slow_in_guest
from .scenario import Scenario
from .service import Child, Unit, cli, command, free_port
from .settings import MIB, NO_POOL
from .supervisor import Supervisor
from .waiting import wait_for

__all__ = [
    "MIB",
    "NO_POOL",
    "OPS",
    "ORG",
    "Api",
    "Child",
    "Response",
    "Scenario",
    "Supervisor",
    "Unit",
    "artifact_read",
    "artifact_write",
    "bash",
    "cli",
    "command",
    "deadline",
    "dispatch",
    "exec_argv",
    "free_port",
    "fresh",
    "guest_only",
    "host_only",
    "in_background",
    "kernel",
    "machine",
    "needs",
    "needs_root",
    "python",
    "run_path",
    "slow",
    "slow_in_guest",
    "wait_for",
]
