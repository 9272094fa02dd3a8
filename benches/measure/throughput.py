"""Operations a second under saturation, against a loop of bare bwrap on the same cores."""

import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial

from harness import Supervisor, fresh

from .common import Options, daemon, table
from .contenders import BWRAP, OURS, TRUE, Caller, bwrap

CALLERS = [1, 2, 4, 8, 16, 32, 64]
# Calls are counted only while every caller is in full swing.
RAMP_SECONDS, TURN_SECONDS = 1.0, 3.0
# The kernel tears network namespaces down in the background.
REST_SECONDS = 0.5


def start_caller(connect: Callable[[], Callable[[], object]], end: float, tally: int) -> int:
    """A process, since Python's threads take turns to spawn. It writes a byte for each call."""
    if pid := os.fork():
        return pid
    try:
        call = connect()
        while time.monotonic() < end:
            call()
            os.write(tally, b".")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def per_second(count: int, connect: Callable[[], Callable[[], object]]) -> float:
    time.sleep(REST_SECONDS)
    start = time.monotonic() + RAMP_SECONDS
    end = start + TURN_SECONDS
    with tempfile.TemporaryFile("ab") as tally:

        def sample(at: float) -> tuple[float, int]:
            time.sleep(max(0, at - time.monotonic()))
            return time.monotonic(), os.fstat(tally.fileno()).st_size

        callers = [start_caller(connect, end, tally.fileno()) for _ in range(count)]
        (began, before), (ended, after) = sample(start), sample(end)
        if {os.waitpid(pid, 0)[1] for pid in callers} != {0}:
            raise RuntimeError("a caller failed")
    return (after - before) / (ended - began)


def ours(supervisor: Supervisor) -> Callable[[], object]:
    return partial(Caller(supervisor).run, TRUE, run=fresh("run"))


def measure(options: Options) -> None:
    turns: dict[int, list[tuple[float, float]]] = {count: [] for count in CALLERS}
    with daemon() as supervisor:
        sides = partial(bwrap, TRUE), partial(ours, supervisor)
        for _ in range(options.count(5)):
            for count in CALLERS:
                turns[count].append((per_second(count, sides[0]), per_second(count, sides[1])))
    medians = {n: [*map(statistics.median, zip(*pairs, strict=True))] for n, pairs in turns.items()}
    best = max(theirs for theirs, _ in medians.values())
    rows = [[n, theirs, own, own / theirs, own / best] for n, (theirs, own) in medians.items()]
    header = ["Callers", BWRAP, OURS, "Ratio", "To bwrap's best"]
    table(f"`/usr/bin/true` a second, the median of {options.count(5)} turns:", header, rows)
