"""Scenarios that work in a live sandbox, through the Python client."""

from functools import cached_property

from . import clients, machine  # noqa: F401  (`clients` makes the next import possible)
from .scenario import Scenario

# isort: split
import sandbox_supervisor as sdk


class InSandbox(Scenario):
    """`self.box` is opened on first use, and closed after the scenario."""

    @cached_property
    def box(self) -> sdk.Sandbox:
        client = sdk.Client(socket=self.supervisor.socket, development=not machine.production())
        return self.enterContext(self.enterContext(client).open())

    def start_until(self, argv: list[str], wanted: str) -> sdk.Job:
        """A job that has printed `wanted`."""
        job, seen = self.box.start(argv), ""
        while wanted not in seen:
            chunk = job.read()
            assert chunk, f"it ended without {wanted!r}: {seen!r}"
            seen += chunk.text
        return job
