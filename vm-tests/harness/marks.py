"""Marks that say where and when a scenario runs. Each fits a method or a whole class."""

import os
import shutil
import unittest
from collections.abc import Callable
from typing import Any, TypeVar

from . import machine

T = TypeVar("T")
DEFAULT_DEADLINE_S = 300


def _mark(name: str, value: object = True) -> Callable[[T], T]:
    def apply(target: T) -> T:
        setattr(target, f"_mark_{name}", value)
        return target

    return apply


def guest_only(target: T) -> T:
    """Needs production mode, or would harm a machine that is not disposable."""
    return _mark("guest_only")(target)


def host_only(target: T) -> T:
    """Needs development mode, or gains nothing from the guest's slow CPU."""
    return _mark("host_only")(target)


def slow(target: T) -> T:
    """Runs only with `--slow`, which scripts/release-check passes."""
    return _mark("slow")(target)


def slow_in_guest(target: T) -> T:
    """Quick on the host, and `slow` in the guest."""
    return _mark("slow_in_guest")(target)


def deadline(seconds: int) -> Callable[[T], T]:
    """Gives a scenario more than the default five minutes."""
    return _mark("deadline", seconds)


def needs(*tools: str) -> Callable[[Any], Any]:
    """Skips unless each tool is on PATH, or exists if it is an absolute path."""
    missing = [t for t in tools if not (os.path.exists(t) if t[0] == "/" else shutil.which(t))]
    return unittest.skipIf(missing, f"needs {', '.join(missing)}")


def needs_root(target: Any) -> Any:
    """Skips for an ordinary user."""
    return unittest.skipIf(os.geteuid() != 0, "needs root")(target)


def mark_of(test: unittest.TestCase, name: str) -> Any:
    method = getattr(test, test.id().rpartition(".")[2], None)
    return getattr(method, f"_mark_{name}", None) or getattr(test, f"_mark_{name}", None)


def belongs_here(test: unittest.TestCase) -> bool:
    return not mark_of(test, "host_only" if machine.production() else "guest_only")


def is_slow(test: unittest.TestCase) -> bool:
    return bool(mark_of(test, "slow") or (machine.production() and mark_of(test, "slow_in_guest")))
