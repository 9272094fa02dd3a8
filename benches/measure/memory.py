"""The daemon's resident memory, and its CPU time when idle."""

import time
from pathlib import Path

from harness import MIB, Supervisor, bash, kernel, run_path, wait_for

from .common import Options, daemon, table

PARKED, IN_FLIGHT, ARTIFACT_MIB, IDLE_SECONDS, BURSTS = 8, 64, 500, 5, 3
# A burst's threads end ten seconds after it, which is not yet idleness.
SETTLE_SECONDS = 15


def mib(pid: int, file: str, field: str) -> float:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def row(label: str, supervisor: Supervisor) -> list[object]:
    sandboxes = kernel.descendants(supervisor.pid, kernel.processes())
    shares = [mib(p.pid, "smaps_rollup", "Pss") for p in sandboxes if p.pid != supervisor.pid]
    resident, peak = (mib(supervisor.pid, "status", field) for field in ["VmRSS", "VmHWM"])
    return [label, resident, peak, float(sum(shares))]


def cpu_ticks(pid: int) -> int:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[11:13]))


def sleeping(supervisor: Supervisor) -> int:
    return sum(process.name == "sleep" for process in supervisor.footprint.processes())


def move_artifact(supervisor: Supervisor) -> None:
    path, size = f"{run_path('large')}/artifacts/file", ARTIFACT_MIB * MIB
    with supervisor.connect() as connection, connection.makefile("rb") as answers:
        connection.sendall(f"PUT {path} HTTP/1.1\r\nContent-Length: {size}\r\n\r\n".encode())
        for _ in range(ARTIFACT_MIB):
            connection.sendall(bytes(MIB))
        connection.sendall(f"GET {path} HTTP/1.1\r\nConnection: close\r\n\r\n".encode())
        if sum(map(len, iter(lambda: answers.read(MIB), b""))) < size:
            raise RuntimeError("the artifact did not come back")


def measure(_: Options) -> None:
    with daemon({"pool": {"min": PARKED}}) as supervisor:
        wait_for(lambda: supervisor.metrics()["sandbox_parked"] == PARKED, "the pool to fill")
        rows = [row(f"Idle, with {PARKED} parked", supervisor)]
        move_artifact(supervisor)
        rows.append(row(f"After {ARTIFACT_MIB} MiB in and out", supervisor))

        # Each holds nearly all the output that it may.
        script = "seq 40000; exec sleep 600"
        for _burst in range(BURSTS):
            sleepers = [bash(script, allow=["seq", "sleep"]) for _ in range(IN_FLIGHT)]
            results = [supervisor.submit(sleeper) for sleeper in sleepers]
            wait_for(lambda: sleeping(supervisor) == IN_FLIGHT, "all to start")
            in_flight = row(f"{IN_FLIGHT} operations in flight", supervisor)
            for sleeper, result in zip(sleepers, results, strict=True):
                supervisor.cancel(sleeper)
                result.result()
        time.sleep(SETTLE_SECONDS)
        ticks = cpu_ticks(supervisor.pid)
        time.sleep(IDLE_SECONDS)
        ticks = cpu_ticks(supervisor.pid) - ticks
        rows += [in_flight, row("Idle again, with its cache of results full", supervisor)]
    table("MiB:", ["", "Daemon, resident", "Its peak so far", "Sandboxes' processes (PSS)"], rows)
    print(f"Idle for {IDLE_SECONDS} s, the daemon used {ticks} ticks of CPU time.\n")
