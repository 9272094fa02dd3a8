"""Operations a second under saturation, against a loop of bare bwrap on the same cores."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .common import Options, daemon, table
from .contenders import BWRAP, OURS, TRUE, Caller, bwrap

CALLERS = [1, 2, 4, 8, 16, 32, 64]
TURN_SECONDS = 2.0
# The kernel tears network namespaces down in the background.
REST_SECONDS = 0.5


def per_second(callers: Sequence[Callable[[], object]]) -> float:
    time.sleep(REST_SECONDS)
    started = time.perf_counter()

    def loop(call: Callable[[], object]) -> int:
        done = 0
        while time.perf_counter() - started < TURN_SECONDS:
            call()
            done += 1
        return done

    with ThreadPoolExecutor(len(callers)) as threads:
        return sum(threads.map(loop, callers)) / (time.perf_counter() - started)


def measure(options: Options) -> None:
    turns: dict[int, list[tuple[float, float]]] = {count: [] for count in CALLERS}
    with daemon() as supervisor:
        ours = [partial(Caller(supervisor).run, TRUE) for _ in range(max(CALLERS))]
        for _ in range(options.count(3)):
            for count in CALLERS:
                turns[count].append((per_second([bwrap(TRUE)] * count), per_second(ours[:count])))
    rows = []
    for count, pairs in turns.items():
        theirs, own = (statistics.median(side) for side in zip(*pairs, strict=True))
        rows.append([count, theirs, own, own / theirs])
    table("`/usr/bin/true` a second:", ["Callers", BWRAP, OURS, "Ratio"], rows)
