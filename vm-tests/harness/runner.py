"""Selects scenarios, runs them here or in the guest, and reports each with its time."""

import argparse
import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import machine, marks

SCENARIOS = machine.TESTS / "scenarios"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vm-tests/run", description="Run scenarios, by default here in development mode."
    )
    add = parser.add_argument
    add("patterns", nargs="*", metavar="FILE[:NAME]", help="parts of a file's and a test's name")
    add("--guest", action="store_true", help="in the QEMU guest, in production mode")
    add("--kernel", default="6.12", choices=["6.1", "6.12"], help="the guest's Linux")
    add("--append", default="", metavar="ARGS", help="for the guest's kernel command line")
    add("--production", action="store_true", help="here in production mode; harms the machine")
    add("--slow", action="store_true", help="only the scenarios marked slow")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="set a variable")
    add("--list", action="store_true", help="name the scenarios and run none")
    add("-x", "--fail-fast", action="store_true", help="stop at the first failure")
    return parser.parse_intermixed_args()


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from flatten(item)
        else:
            yield item


def matching(patterns: list[str]) -> list[unittest.TestCase]:
    """Imports only the files that are asked for: the guest compiles Python slowly."""
    sys.path.insert(0, str(SCENARIOS))
    wanted = [pattern.partition(":")[::2] for pattern in patterns or [""]]
    unused, tests = set(wanted), []
    for file in sorted(SCENARIOS.glob("test_*.py")):
        for_file = [pattern for pattern in wanted if Path(pattern[0]).name in file.name]
        if not for_file:
            continue
        module = importlib.import_module(file.stem)
        for test in flatten(unittest.defaultTestLoader.loadTestsFromModule(module)):
            if hits := {p for p in for_file if p[1] in test.id().partition(".")[2]}:
                unused -= hits
                tests.append(test)
    if unused:
        sys.exit(f"no scenario matches {', '.join(':'.join(p).rstrip(':') for p in unused)}")
    return tests


def on_deadline(*_: object) -> None:
    raise AssertionError("the scenario passed its deadline")


class Report(unittest.TestResult):
    """One line for each scenario as it ends, with its failures right below."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = {"ok": 0, "FAIL": 0, "skip": 0}
        self.failed: list[str] = []
        self.inside = False
        self.verdict, self.notes, self.since = "ok", "", time.monotonic()

    def startTest(self, test: unittest.TestCase) -> None:
        self.inside = True
        signal.alarm(marks.mark_of(test, "deadline") or marks.DEFAULT_DEADLINE_S)

    def stopTest(self, test: unittest.TestCase) -> None:
        signal.alarm(0)
        if self.verdict == "FAIL":
            self.failed.append(test.id())
            self.notes += "\n" + getattr(test, "logs", "")
        self.counts[self.verdict] += 1
        seconds = time.monotonic() - self.since
        print(f"{self.verdict:4} {seconds:6.1f}s  {test.id()}{self.notes}", flush=True)
        self.inside, self.verdict, self.notes, self.since = False, "ok", "", time.monotonic()

    def note(self, test: unittest.TestCase, verdict: str, text: str) -> None:
        if self.verdict != "FAIL":
            self.verdict = verdict
        self.notes += text
        if not self.inside:  # a class or module fixture
            self.stopTest(test)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        failure = traceback.TracebackException(*err)
        failure.stack[:] = [f for f in failure.stack if f.filename.startswith(str(machine.REPO))]
        self.note(test, "FAIL", "\n" + "".join(failure.format()).rstrip())
        self.shouldStop = self.failfast

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.notes += f"\n--- {subtest.id().removeprefix(test.id()).strip()}"
            self.addError(test, err)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.note(test, "skip", f"  ({reason})")


def run_here(options: argparse.Namespace) -> int:
    found = matching(options.patterns)
    tests = [t for t in found if marks.belongs_here(t) and marks.is_slow(t) == options.slow]
    if options.list:
        print("\n".join(test.id() for test in tests))
        return 0
    mode = "production" if machine.production() else "development"
    print(
        f"{len(tests)} scenarios in {mode} mode on Linux {os.uname().release}"
        f" ({len(found) - len(tests)} more belong to another mode or speed)",
        flush=True,
    )
    signal.signal(signal.SIGALRM, on_deadline)
    report = Report()
    report.failfast = options.fail_fast
    unittest.TestSuite(tests).run(report)
    for name in report.failed:
        print(f"failed: {name}")
    print("{ok} passed, {FAIL} failed, {skip} skipped".format(**report.counts), flush=True)
    return 1 if report.failed else 0


def run_in_guest(options: argparse.Namespace, stage: Path) -> int:
    settings = [f"GUEST_APPEND={options.append}"]
    settings += [f"{k}={v}" for k, v in os.environ.items() if k.startswith("GUEST_")]
    flags = ["--slow"] * options.slow + ["--fail-fast"] * options.fail_fast
    # virtiofs is slow to execute from, and a hardened unit could not see a home.
    install = 'install "$0" /usr/local/bin/ && exec "$@"'
    inside = ["sh", "-c", install, str(stage / "sandbox-supervisor"), "env"]
    inside += ["SANDBOX_SUPERVISOR_BIN=/usr/local/bin/sandbox-supervisor", *options.env]
    # The Python client needs it, and Debian has no package of it.
    shutil.copytree(machine.TOOLS_PACKAGES / "jsonschema_rs", stage / "jsonschema_rs")
    inside += [
        f"PYTHONPATH={stage}",
        "python3",
        "-B",
        str(machine.TESTS / "run"),
        "--production",
        *flags,
    ]
    guest = [str(machine.TESTS / "guest"), "--kernel", options.kernel]
    guest += ["--share", str(machine.REPO), "--share", str(stage)]
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    argv = [*sudo, "env", *settings, *guest, "--", *inside, *options.patterns]
    return subprocess.run(argv, cwd=machine.REPO).returncode


def main() -> int:
    options = parse_arguments()
    os.environ.update(setting.split("=", 1) for setting in options.env)
    os.environ["PATH"] += f":{machine.TOOLS}/bin:{machine.TOOLS}/conda/bin:/usr/sbin:/sbin"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that fixtures are removed
    if options.production or options.guest:
        os.environ["SANDBOX_TEST_MODE"] = "production"
    if options.production or options.list:
        return run_here(options)
    # A copy does not change under a rebuild, and an ordinary user can reach it.
    with tempfile.TemporaryDirectory(prefix="scenario-bin-", dir="/var/tmp") as stage:
        os.chmod(stage, 0o755)
        copy = shutil.copy(machine.binary(), Path(stage, "sandbox-supervisor"))
        if options.guest:
            return run_in_guest(options, Path(stage))
        os.environ["SANDBOX_SUPERVISOR_BIN"] = str(copy)
        return run_here(options)
