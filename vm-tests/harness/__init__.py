"""The scenario library. See docs/testing.md."""

from typing import Any

from . import kernel, machine
from .api import OPS, Api, Response, in_background, run_path
from .dispatch import ORG, artifact_read, artifact_write, bash, dispatch, exec_argv, fresh, python
from .needs import needs, needs_root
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
    "alone",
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


def __getattr__(name: str) -> Any:
    """The marks of pytest.ini. The benchmarks use this library without pytest."""
    if name not in __all__:
        raise AttributeError(name)
    import pytest

    return getattr(pytest.mark, "timeout" if name == "deadline" else name)
