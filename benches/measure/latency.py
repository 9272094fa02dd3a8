"""How long one program takes, at a gentle rate."""

import time
from functools import partial
from operator import itemgetter

from harness import NO_POOL

from . import chart
from .common import Options, daemon, in_turns, percentile, table
from .contenders import BWRAP, OURS, PLAIN, TRUE, Caller, baselines, spawn

PHASES = ["queue", "build", "gate", "run", "reap", "collect", "cleanup", "commit", "sign"]
COMPILE_SECONDS = 2.5
# The source is made on the spot, so that no contender needs a file of the host's. In the
# supervisor's sandbox the library is an output, which is collected and stored.
COMPILE = """
import os, subprocess, sys, tempfile
body = "int f%d(int n){int s=0;for(int i=0;i<n;i++)s+=i*%d^s>>3;return s;}\\n"
with tempfile.TemporaryDirectory() as folder:
    with open(f"{folder}/f.c", "w") as source:
        source.writelines(body % (i, i) for i in range(int(sys.argv[1])))
    output = "/workspace/output" if os.path.isdir("/workspace/output") else folder
    gcc = f"/usr/bin/gcc -O2 -shared -fPIC {folder}/f.c -o {output}/f.so"
    subprocess.run(gcc.split(), env={"PATH": "/usr/bin"}, check=True)
"""
SYSTEM_CALLS = [
    "/usr/bin/dd",
    "if=/dev/zero",
    "of=/dev/null",
    "bs=1",
    "count=500000",
    "status=none",
]


def report(title: str, times: dict[str, list[float]], against: str) -> None:
    shares = [0.5, 0.99] if len(times[against]) >= 100 else [0.5]
    header = [""]
    for share in shares:
        header += [f"p{share * 100:.0f} ms", f"× {against}"]
    rows = []
    for name, values in times.items():
        row: list[object] = [name]
        for share in shares:
            value = percentile(values, share)
            row += [value, value / percentile(times[against], share)]
        rows.append(row)
    table(f"{title}, {len(times[against])} rounds:", header, rows)


def start_once(rounds: int) -> tuple[float, dict[str, list[float]], list[dict[str, float]]]:
    """The ratio to a cold bwrap, each side's times, and the two daemons' metrics."""
    with daemon() as warm, daemon(config=NO_POOL) as cold:
        sides = baselines(TRUE)
        sides[OURS] = partial(Caller(warm).run, TRUE)
        sides[f"{OURS}, pool off"] = partial(Caller(cold).run, TRUE)
        times = in_turns(rounds, sides)
        ratio = percentile(times[OURS], 0.5) / percentile(times[BWRAP], 0.5)
        return ratio, times, [warm.metrics(), cold.metrics()]


def start(options: Options) -> None:
    runs = sorted((start_once(options.count(200)) for _ in range(options.runs)), key=itemgetter(0))
    print(f"Each run, × {BWRAP}:", ", ".join(f"{ratio:.2f}" for ratio, _, _ in runs), end="\n\n")
    _, times, totals = runs[len(runs) // 2]
    report("`/usr/bin/true`, the median run", times, BWRAP)
    if options.chart:
        chart.draw(times, options.chart)

    def mean_ms(total: dict[str, float], phase: str) -> float:
        name = f'sandbox_phase_seconds_%s{{phase="{phase}"}}'
        return total[name % "sum"] / total[name % "count"] * 1000

    labels = ["parked", "pool off"]
    rows = [
        [label, *(mean_ms(total, phase) for phase in PHASES)]
        for label, total in zip(labels, totals, strict=True)
    ]
    table("Mean milliseconds in each phase, from `/metrics`:", ["", *PHASES], rows)


def functions_to_compile() -> int:
    """As many as take this machine COMPILE_SECONDS."""
    count = 25
    while True:
        started = time.perf_counter()
        spawn(compile_argv(count))
        if time.perf_counter() - started >= COMPILE_SECONDS:
            return count
        count = count * 3 // 2


def compile_argv(functions: int) -> list[str]:
    return ["/usr/bin/python3", "-c", COMPILE, str(functions)]


def programs(options: Options) -> None:
    """Under a profile with two CPUs, since the contenders have no limit."""
    with daemon() as supervisor:
        workloads = {
            "`python3 -c pass`": (["/usr/bin/python3", "-c", "pass"], 100),
            "A million system calls (`dd bs=1`)": (SYSTEM_CALLS, 20),
            "A compile and link (`gcc -O2`)": (compile_argv(functions_to_compile()), 15),
        }
        for title, (argv, rounds) in workloads.items():
            sides = baselines(argv)
            sides[OURS] = partial(
                Caller(supervisor).run, argv, allow=["/usr/bin/gcc"], profile="roomy"
            )
            report(title, in_turns(options.count(rounds), sides), PLAIN)
