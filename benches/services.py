#!/usr/bin/env python3
"""What worker, gateway and ledger add to an operation, and how listing a run scales.

The sides of each comparison take turns, over kept-alive connections, in development mode.
"""

import argparse
import contextlib
import http.client
import json
import os
import socket
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "vm-tests"))

from harness import OPS, ORG, Api, Scenario, Supervisor, exec_argv, kernel, run_path
from harness.dispatch import Json
from harness.servers import Postgres
from harness.site import Server, Site

PAUSE_S = 0.02
LISTED_OPERATIONS = 10
# Copies of the first event, filed under other runs. They are not chained, which a listing ignores.
FILLER = f"""
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {{count}})
    INSERT INTO events
    SELECT org, last + n, 'run_' || (last + n) / 20, 'op_' || (last + n) / 2, hash, body
    FROM numbers, events, (SELECT max(seq) AS last FROM events) AS head
    WHERE org = '{ORG}' AND seq = 1
"""


class Caller:
    def __init__(self, api: Api) -> None:
        self.headers = api.headers
        self.connection = http.client.HTTPConnection("localhost")
        self.connection.sock = stream = api.connect()
        if isinstance(api.address, int):
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def seconds(self, method: str, route: str, body: bytes | None = None) -> float:
        start = time.perf_counter()
        self.connection.request(method, route, body, self.headers)
        answer = self.connection.getresponse()
        content = answer.read()
        took = time.perf_counter() - start
        if answer.status != 200 or json.loads(content).get("status", "ok") != "ok":
            sys.exit(f"HTTP {answer.status}: {content[:500]!r}")
        return took

    def operation(self, run: str | None) -> float:
        return self.seconds("POST", OPS, json.dumps(exec_argv(["true"], run=run)).encode())


def medians_ms(rounds: int, sides: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds + 3):
        for name, measure in sides.items():
            time.sleep(PAUSE_S)
            samples[name].append(measure())
    return {name: statistics.median(values[3:]) * 1000 for name, values in samples.items()}


def start(owner: Scenario, daemon: Supervisor, ledger: Json) -> tuple[Site, Server, Server]:
    site = Site(owner, daemon.manifest, ledger)
    worker = site.start_worker(daemon)
    return site, worker, site.start_gateway(worker.url, "--development")


def overhead(owner: Scenario, daemon: Supervisor, postgres: Postgres | None, rounds: int) -> None:
    memory = owner.enterContext(tempfile.TemporaryDirectory(dir="/dev/shm"))
    _, worker, gateway = start(owner, daemon, {"ledger": f"{memory}/ledger"})
    sides = {
        "supervisor's socket": partial(Caller(daemon).operation, "same"),
        "worker": partial(Caller(worker).operation, "same"),
        "gateway, SQLite without a sync": partial(Caller(gateway).operation, "same"),
        "the same, each in a new run": partial(Caller(gateway).operation, None),
        "gateway, SQLite on disk": partial(Caller(start(owner, daemon, {})[2]).operation, "same"),
    }
    if postgres:
        shared = Caller(start(owner, daemon, postgres.new_ledger())[2])
        sides["gateway, PostgreSQL without a sync"] = partial(shared.operation, "same")
    medians = medians_ms(rounds, sides)
    print(f"/usr/bin/true, median of {rounds}")
    for name, median in medians.items():
        print(f"  {name:36}{median:7.2f} ms  {median - next(iter(medians.values())):+6.2f}")
    for server in (worker, gateway):
        process = kernel.process(server.service.pid)
        assert process
        peak = int(process.status()["VmHWM"].split()[0]) / 1024
        print(f"  the {server.kind}'s peak memory: {peak:.1f} MiB")


def filled(owner: Scenario, daemon: Supervisor, postgres: Postgres | None, events: int) -> Server:
    """A gateway whose ledger has about that many events, with those of `listed` among them."""
    site, _, gateway = start(owner, daemon, postgres.new_ledger() if postgres else {})
    filler = FILLER.format(count=events // LISTED_OPERATIONS)
    for _ in range(LISTED_OPERATIONS):
        gateway.run(exec_argv(["true"], run="listed"))
        if postgres:
            postgres.sql(site.config["gateway"]["ledger"], filler)
        else:
            with contextlib.closing(sqlite3.connect(site.ledger)) as database:
                database.executescript(f"PRAGMA synchronous = OFF; {filler}")
    return gateway


def listing(
    owner: Scenario, daemon: Supervisor, postgres: Postgres | None, args: argparse.Namespace
) -> None:
    gateways = {
        f"{count:,}": filled(owner, daemon, postgres, count) for count in (1000, args.events)
    }
    route = f"{run_path('listed')}/events"
    sides = {
        name: partial(Caller(gateway).seconds, "GET", route) for name, gateway in gateways.items()
    }
    (few, short), (many, long) = medians_ms(args.rounds, sides).items()
    print(f"A run's {2 * LISTED_OPERATIONS} events from {'PostgreSQL' if postgres else 'SQLite'}")
    print(f"  among {few}: {short:.2f} ms; among {many}: {long:.2f} ms; {long / short:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the sandbox-supervisor to measure")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--events", type=int, default=1_000_000, help="the large ledger's size")
    parser.add_argument("--postgres", action="store_true", help="also measure on PostgreSQL")
    args = parser.parse_args()
    os.environ["SANDBOX_SUPERVISOR_BIN"] = args.binary
    owner = Scenario()
    try:
        daemon = owner.enterContext(contextlib.closing(Supervisor())).start()
        postgres = owner.enterContext(contextlib.closing(Postgres())) if args.postgres else None
        overhead(owner, daemon, postgres, args.rounds)
        for database in [None, postgres] if postgres else [None]:
            listing(owner, daemon, database, args)
    finally:
        owner.doCleanups()


if __name__ == "__main__":
    main()
