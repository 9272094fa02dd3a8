"""The base class of every scenario."""

import atexit
import json
import os
import shutil
import tempfile
import unittest
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from . import machine
from .api import Response
from .dispatch import Json
from .service import Argv, Child, Unit, command
from .supervisor import Supervisor

CLEANUP_FLAGS = ("processTreeReaped", "cgroupRemoved", "workspaceTornDown", "quotaReleased")
_LOG_LINES = 25

# Daemons that outlive a scenario, by the class whose settings made them; None is the default.
_shared: dict[type | None, Supervisor] = {}


@atexit.register
def close_shared() -> None:
    while _shared:
        _shared.popitem()[1].close()


class Scenario(unittest.TestCase):
    """`self.supervisor` is started on first use, and checked for leftovers after each scenario.

    Every class without `settings` shares one, so use fresh ids and never stop it. With
    `settings` (the arguments of `Supervisor`) the class has its own.
    """

    settings: ClassVar[dict[str, Any] | None] = None
    maxDiff = None
    failed = False  # known once the cleanups begin

    @classmethod
    def tearDownClass(cls) -> None:
        if own := _shared.pop(cls, None):
            own.close()

    def doCleanups(self) -> Any:
        # unittest has no public way to ask.
        self.failed = bool(self._outcome and not self._outcome.success)  # type: ignore[attr-defined]
        return super().doCleanups()

    @cached_property
    def supervisor(self) -> Supervisor:
        key = None if self.settings is None else type(self)
        if key not in _shared:
            _shared[key] = Supervisor(**(self.settings or {}))
            try:
                _shared[key].start()
            except BaseException:
                _shared.pop(key).close()
                raise
        self.addCleanup(self._check_shared, key)
        return _shared[key]

    def _check_shared(self, key: type | None) -> None:
        supervisor = _shared[key]
        try:
            self.assertTrue(supervisor.running(), "the daemon died")
            supervisor.assert_nothing_remains()
        except BaseException:  # the next scenario gets a clean one
            _print_tail("daemon", supervisor.log())
            _shared.pop(key).close()
            raise
        self._keep_log("daemon", supervisor)

    def _keep_log(self, name: str, source: Supervisor | Child | Unit) -> None:
        if self.failed:  # reading the journal is slow
            _print_tail(name, source.log())

    def new_supervisor(self, **settings: Any) -> Supervisor:
        """A daemon for this scenario alone, not yet started."""
        supervisor = Supervisor(**settings)
        self.addCleanup(supervisor.close)
        self.addCleanup(self._keep_log, "daemon", supervisor)
        return supervisor

    def start_supervisor(self, **settings: Any) -> Supervisor:
        return self.new_supervisor(**settings).start()

    def folder(self) -> Path:
        """An empty folder that any user may enter, removed after the scenario."""
        folder = Path(tempfile.mkdtemp(prefix="scenario-", dir=machine.plain_disk()))
        os.chmod(folder, 0o755)
        self.addCleanup(shutil.rmtree, folder)
        return folder

    def disk(self, size: int, mkfs: Argv = ("mkfs.xfs", "-q"), options: str = "prjquota") -> Path:
        """A new file system on a loop device, for `guest_only` scenarios."""
        folder = self.folder()
        image, point = folder / "image", folder / "disk"
        with image.open("wb") as file:
            file.truncate(size)
        command(*mkfs, image)
        command("mount", "--mkdir", "-o", f"loop,{options}", image, point)
        self.addCleanup(command, "umount", "--lazy", point)
        return point

    def spawn(
        self, argv: Argv, env: Mapping[str, str] | None = None, user: str | None = None
    ) -> Child:
        """A background process, stopped after the scenario."""
        child = Child(argv, self.folder() / "log", env, user)
        self.addCleanup(child.close)
        self.addCleanup(self._keep_log, " ".join(Path(word).name for word in argv[:2]), child)
        return child

    def assert_result(self, result: Json, /, **expected: Any) -> None:
        """The result, or an object in it, holds each of these keys with this value."""
        actual = {key: result.get(key, "<absent>") for key in expected}
        if actual != expected:
            context = ("status", "reason", "message", "exitCode", "signal", "stdout", "stderr")
            seen = {key: result[key] for key in context if key in result}
            self.assertEqual(actual, expected, json.dumps(seen, ensure_ascii=False)[:4000])

    def run_ok(self, dispatch: Json, /, **expected: Any) -> Json:
        """Runs on `self.supervisor`; the result must be `ok` with exit code 0, and `expected`."""
        result = self.supervisor.run(dispatch)
        self.assert_ok(result, **expected)
        return result

    def assert_ok(self, result: Json, /, **expected: Any) -> None:
        exited = {"exitCode": 0} if result.get("op") == "exec_argv" else {}
        self.assert_result(result, **{"status": "ok", **exited, **expected})

    def assert_cleaned_up(self, result: Json) -> None:
        self.assert_result(result["cleanup"], **dict.fromkeys(CLEANUP_FLAGS, True))

    def assert_refused(
        self, response: Response, status: int, code: str, field: str | None = None
    ) -> Json:
        """An error body with this code, which names `field` if one is given."""
        error: Json = response.expect(status).json["error"]
        self.assertEqual(error["code"], code, error)
        self.assertTrue(error["message"])
        if field is not None:
            self.assertEqual(error["field"], field, error)
            self.assertIn(field, error["message"])
        return error


def _print_tail(name: str, log: str) -> None:
    """pytest shows it under the failure."""
    for line in log.splitlines()[-_LOG_LINES:]:
        print(f"  {name}| {line}")
