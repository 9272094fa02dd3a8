"""Which scenarios pytest runs here, and what counts as a failure."""

import itertools
import os
import signal
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from harness import machine, scenario


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("scenarios").addoption
    patterns = {"action": "append", "default": [], "metavar": "FILE[:NAME]"}
    add("--scenario", help="run only these, by parts of a file's and a test's name", **patterns)
    add("--slow", action="store_true", help="only the scenarios marked slow")
    add("--no-skips", action="store_true", help="a skip is a failure")
    add("--may-skip", help="but for these", **patterns)
    add("--claims", type=Path, help="a folder by which several machines share the files out")


def pytest_configure() -> None:
    os.environ["PATH"] += f":{machine.TOOLS}/bin:{machine.TOOLS}/conda/bin:/usr/sbin:/sbin"


def pytest_sessionfinish() -> None:
    scenario.close_shared()


def names_file(pattern: str, file: Path) -> bool:
    return Path(pattern.partition(":")[0]).name in file.name


def names_item(pattern: str, item: pytest.Item) -> bool:
    name = ".".join(item.nodeid.split("::")[1:])
    return names_file(pattern, item.path) and pattern.partition(":")[2] in name


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Imports only the files that are asked for."""
    patterns = config.option.scenario or [""]
    wanted = collection_path.is_dir() or any(names_file(p, collection_path) for p in patterns)
    return None if wanted else True


def belongs_here(item: pytest.Item) -> bool:
    marks = {mark.name for mark in item.iter_markers()}
    if machine.production():
        elsewhere, slow = "host_only", {"slow", "slow_in_guest"}
    else:
        elsewhere, slow = "guest_only", {"slow"}
    return elsewhere not in marks and bool(marks & slow) == item.config.option.slow


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> None:
    patterns = config.option.scenario or [""]
    unused = [p for p in patterns if not any(names_item(p, item) for item in items)]
    if unused and not session.testsfailed:  # a file that does not import says more
        raise pytest.UsageError(f"no scenario matches {', '.join(unused)}")
    chosen = {i for i in items if belongs_here(i) and any(names_item(p, i) for p in patterns)}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_collection_finish(session: pytest.Session) -> None:
    """A signal fails the scenario, whose cleanups unittest would skip after an interrupt."""

    def stop(number: int, _: object) -> None:
        if not session.shouldfail:
            session.shouldfail = f"stopped by {signal.Signals(number).name}"
            pytest.fail(session.shouldfail)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def run_file(session: pytest.Session, items: Sequence[pytest.Item]) -> None:
    for item, following in itertools.zip_longest(items, items[1:]):
        if not session.shouldfail:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)


def pytest_runtestloop(session: pytest.Session) -> bool | None:
    """Runs each file that no other machine has taken: xdist cannot reach a guest."""
    claims = session.config.option.claims
    if not claims or session.testsfailed:
        return None
    for file, items in itertools.groupby(session.items, lambda item: item.path):
        try:
            (claims / file.name).mkdir()
        except FileExistsError:
            continue
        run_file(session, list(items))
    return True


@pytest.hookimpl(wrapper=True)
def pytest_report_teststatus(report: pytest.TestReport) -> Generator[None, Any, Any]:
    """Adds the time: pytest's own `times` style loses it under xdist."""
    category, letter, word = yield
    if report.when == "call" and word and isinstance(word, str):
        word = f"{word} {report.duration:.1f}s"
    return category, letter, word


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    option = item.config.option
    if report.skipped and option.no_skips and not any(names_item(p, item) for p in option.may_skip):
        assert isinstance(report.longrepr, tuple)
        report.outcome, report.longrepr = (
            "failed",
            f"{report.longrepr[2]} (and no skip is expected)",
        )
    # pytest passes a test whose subtest failed, and would not show its logs.
    failed = getattr(getattr(item, "instance", None), "failed", False)
    if report.when == "call" and report.passed and failed:
        report.outcome, report.longrepr = "failed", "a subtest failed"
    return report
