"""That a full store, many outputs and a large state cost no more than they must."""

import statistics
from functools import partial

from harness import Supervisor

from .common import Options, daemon, in_turns, percentile, table
from .contenders import TRUE, Caller

RUNS, STATE_FILES, FEW_FILES, MANY_FILES = 10_000, 50_000, 1_000, 10_000
MAKE_FILES = """
import os, sys
for number in range(int(sys.argv[1])):
    os.makedirs(f"d{number // 100}", exist_ok=True)
    open(f"d{number // 100}/f{number}", "w").write(str(number))
"""


def make_files(count: int) -> list[str]:
    return ["/usr/bin/python3", "-c", MAKE_FILES, str(count)]


def compared(label: str, times: dict[str, list[float]]) -> list[object]:
    small, large = (percentile(values, 0.5) for values in times.values())
    return [label, small, large, large / small]


def full_store(options: Options) -> list[object]:
    with daemon() as empty, daemon() as full:
        callers = {"empty": Caller(empty), "full": Caller(full)}
        for number in range(RUNS):
            callers["full"].request("PUT", f"/v1/sandbox/runs/bench/r{number}/artifacts/f", b"x")
        callers["empty"].request("PUT", "/v1/sandbox/runs/bench/r0/artifacts/f", b"x")
        sides = {name: partial(caller.run, TRUE, "r0") for name, caller in callers.items()}
        return compared(
            f"A start with 1 run stored, and {RUNS:,}", in_turns(options.count(200), sides)
        )


def large_state(supervisor: Supervisor, options: Options) -> list[object]:
    caller = Caller(supervisor)
    caller.run(
        make_files(STATE_FILES), "large", state=True, cwd="/workspace/state", profile="roomy"
    )
    sides = {run: partial(caller.run, TRUE, run, state=True) for run in ["none", "large"]}
    label = f"A start with an empty state, and {STATE_FILES:,} files"
    return compared(label, in_turns(options.count(100), sides))


def collection(supervisor: Supervisor, options: Options) -> list[object]:
    """The daemon's own phases after the program has ended: collect, cleanup and commit."""
    caller = Caller(supervisor)

    def spent_ms() -> float:
        totals = supervisor.metrics()
        phases = ["collect", "cleanup", "commit"]
        return 1000 * sum(
            totals.get(f'sandbox_phase_seconds_sum{{phase="{p}"}}', 0) for p in phases
        )

    times: dict[int, list[float]] = {FEW_FILES: [], MANY_FILES: []}
    for number in range(options.count(5)):
        for count, values in times.items():
            before = spent_ms()
            result = caller.run(make_files(count), f"out{count}-{number}", profile="roomy")
            values.append(spent_ms() - before)
            if len(result["artifacts"]) != count:
                raise RuntimeError(f"not all {count} files were collected")
    few, many = (statistics.median(values) for values in times.values())
    return [f"Collecting {FEW_FILES:,} files, and {MANY_FILES:,}", few, many, many / few]


def measure(options: Options) -> None:
    rows = [full_store(options)]
    with daemon() as supervisor:
        rows += [large_state(supervisor, options), collection(supervisor, options)]
    table("Median milliseconds:", ["", "Small", "Large", "Ratio"], rows)
