"""A long mixed load after which the daemon holds what it held before. See scripts/soak."""

import itertools
import os
import random
import shutil
import threading
import time
from contextlib import closing, suppress

from harness import (
    MIB,
    Scenario,
    artifact_read,
    artifact_write,
    bash,
    deadline,
    exec_argv,
    fresh,
    in_background,
    machine,
    run_path,
    slow,
    wait_for,
)
from harness.box import TOOL, opened
from harness.network import ORIGIN, TOOLS, ProxiedHost, online

CALLERS = 4
LIVE_SHARE = 0.03
WITH_PROXY = os.geteuid() == 0 and all(map(shutil.which, TOOLS))
# The daemon must remember each id for ten minutes. Beyond that, memory has to stay flat.
BYTES_PER_REMEMBERED_ID = 128
MEMORY_SLACK_BYTES = 8 * MIB


def ordinary_work(supervisor, run):
    """Each entry is a weight, and a function that gives a dispatch and what its result holds."""
    token = fresh("t")

    def cancelled():
        request = exec_argv(["sleep", "600"], run=run)
        threading.Timer(0.005, supervisor.cancel, [request]).start()
        return request, {"status": "cancelled"}

    def through_the_store():
        supervisor.upload(run, "in", token.encode())
        request = exec_argv(["tee", "out"], run=run, stdinFrom="in", inputs=["in"])
        return request, {"status": "ok", "stdout": token}

    def read():
        supervisor.upload(run, "in", token.encode())
        payload = {"content": token, "encoding": "utf8", "size": len(token)}
        return artifact_read("in", run=run), {"status": "ok", "payload": payload}

    def with_state():
        script = f"printf {token} >~/kept; printf %s $(<~/kept)"
        return bash(script, run=run, state=True), ok

    def through_the_proxy():
        request = exec_argv(["curl", "-s", f"http://{ORIGIN}/hello.txt"], run=run)
        return online(request), {"status": "ok", "stdout": "hello\n"}

    ok = {"status": "ok", "stdout": token}
    return [
        (40, lambda: (exec_argv(["printf", token], run=run), ok)),
        (15, lambda: (exec_argv(["cat"], run=run, stdin=token, profile="small"), ok)),
        (10, lambda: (bash(f"sleep 600 & printf {token}", allow=["sleep"], run=run), ok)),
        (5, lambda: (bash("kill -9 $$", run=run), {"status": "ok", "signal": 9})),
        (5, lambda: (artifact_write("w", token, run=run), {"status": "ok"})),
        (5, through_the_store),
        (5, read),
        (5, cancelled),
        (3, with_state),
        (2 * WITH_PROXY, through_the_proxy),
        (4, lambda: (exec_argv(["sleep", "600"], run=run, timeoutMs=10), {"status": "timeout"})),
        (3, lambda: (exec_argv(["yes"], run=run), {"reason": "output_cap_exceeded"})),
        (3, lambda: (artifact_read("absent", run=run), {"status": "denied"})),
    ]


def hostile_work(run):
    """Bombs, for the guest alone."""
    small = {"run": run, "profile": "small"}
    forks = exec_argv(["perl", "-e", "1 while defined fork; exit 1"], **small)
    memory = exec_argv(["tail", "/dev/zero"], limits={"memoryMaxBytes": 16 * MIB}, **small)
    disk = exec_argv(["dd", "if=/dev/zero", "of=/tmp/f", "bs=64k"], **small)
    inodes = bash("while : >/tmp/$((i++)); do :; done; exit 1", **small)
    tree = "ln -s / root; mkfifo pipe; mkdir -p /tmp/$(printf 'd/%.0s' {1..150}); chmod 0 /tmp/d"
    return [
        (3, lambda: (forks, {"limitsHit": ["pids"]})),
        (4, lambda: (memory, {"reason": "memory_limit_exceeded"})),
        (4, lambda: (disk, {"reason": "workspace_quota_exceeded"})),
        (4, lambda: (inodes, {"reason": "workspace_quota_exceeded"})),
        (
            4,
            lambda: (
                bash(tree, allow=["ln", "mkfifo", "mkdir", "chmod"], **small),
                {"exitCode": 0},
            ),
        ),
    ]


def streamed(supervisor, request):
    """The result, with the output put back into it."""
    *chunks, last = supervisor.stream(request)
    stdout = "".join(chunk["data"] for chunk in chunks if chunk["stream"] == "stdout")
    return {**last["result"], "stdout": stdout}


def holdings(supervisor, host):
    footprint = supervisor.footprint
    processes = footprint.processes()
    return {
        "descriptors": len(os.listdir(f"/proc/{supervisor.pid}/fd")),
        "threads": len(os.listdir(f"/proc/{supervisor.pid}/task")),
        "processes": len(processes),
        "zombies": sum(process.state == "Z" for process in processes),
        "mounts": len(footprint.mounts()),
        "cgroups": len(footprint.cgroups()),
        "quota records": len(footprint.quota_projects()) + len(footprint.state_projects()),
        "links, routes and tables": len(host.leftovers()) if host else "skipped",
    }


class Soak(Scenario):
    def live_work(self, supervisor, run):
        """Commands of each ending. It leaves a process in the background, and one running."""
        box, token = opened(supervisor, run=run, profile="small"), fresh("t").encode()
        left = box.bash(f"sleep 600 & printf {token.decode()}")
        self.assertEqual((left["status"], left["stdout"]), ("ok", token))
        self.assertEqual(box.run(["sleep", "600"], timeoutMs=10)["status"], "timeout")
        self.assertEqual(box.run(["/absent"])["reason"], "executable_not_found")
        box.start([TOOL, "watch", "/tmp"], piped=True).leave()
        job = box.start(["cat"], terminal={"rows": 24, "columns": 80})
        job.write(token).expect(200)
        job.expect(token)
        result = box.close()
        self.assertEqual(job.wait()["status"], "cancelled")
        self.assertEqual(result["extensions"]["live"]["receipts"], 5)
        self.assert_result(result, status="ok")
        self.assert_cleaned_up(result)

    def caller(self, supervisor, seed, tickets, total):
        chance, run = random.Random(seed), fresh("run")
        while (ticket := next(tickets)) < total:
            if chance.random() < LIVE_SHARE:
                self.live_work(supervisor, run)
                continue
            work = ordinary_work(supervisor, run)
            work += hostile_work(run) if machine.production() else []
            weights, makers = zip(*work, strict=True)
            request, expected = chance.choices(makers, weights)[0]()
            is_streamed = "stdout" in expected and chance.random() < 0.1
            result = streamed(supervisor, request) if is_streamed else supervisor.run(request)
            self.assert_result(result, **expected)
            self.assert_cleaned_up(result)
            if chance.random() < 0.02:
                supervisor.request("DELETE", run_path(run)).expect(200, 204, 404)
                run = fresh("run")
            if total >= 1000 and ticket % (total // 5) == 0:
                print(f"  {supervisor.memory_bytes() / MIB:.1f} MiB resident", flush=True)
        supervisor.request("DELETE", run_path(run)).expect(200, 204, 404)

    def load(self, supervisor, total):
        tickets = itertools.count()
        seeds = range(total, total + CALLERS)
        for caller in [in_background(self.caller, supervisor, s, tickets, total) for s in seeds]:
            caller.result()

    def soak(self, total):
        """Returns the growth in memory that remembered ids do not explain."""
        config = {"pool": {"idleSeconds": 1}, "admission": {"resultCacheBytes": MIB}}
        host = self.enterContext(closing(ProxiedHost())) if WITH_PROXY else None
        supervisor = self.start_supervisor(**(host.settings if host else dict)(config=config))
        # The first live sandbox compiles a filter, which the daemon keeps.
        self.live_work(supervisor, fresh("run"))
        if host:
            # The first link opens the netlink socket that owns every link's rules.
            self.assert_ok(supervisor.run(online(exec_argv(["true"]))))
        time.sleep(2 * config["pool"]["idleSeconds"])
        wait_for(lambda: len(supervisor.footprint.parked()) == 2, "the pool to fill")
        supervisor.assert_nothing_remains()
        before, began = holdings(supervisor, host), time.monotonic()

        warm_up = total // 5
        self.load(supervisor, warm_up)
        memory = supervisor.memory_bytes()
        self.load(supervisor, total - warm_up)
        seconds = time.monotonic() - began

        def excess():
            return {
                k: (before[k], n) for k, n in holdings(supervisor, host).items() if n > before[k]
            }

        with suppress(AssertionError):
            wait_for(lambda: not excess(), "idle threads and parked sandboxes to go")
        self.assertEqual(excess(), {}, "(before, after)")
        self.assertEqual(supervisor.metrics()["sandbox_leases"], 0)
        supervisor.assert_nothing_remains()
        growth = supervisor.memory_bytes() - memory
        print(
            f"  {total} operations in {seconds:.0f} s; memory grew {growth / MIB:.1f} MiB;", before
        )
        return growth - (total - warm_up) * min(1, 600 / seconds) * BYTES_PER_REMEMBERED_ID

    def test_short(self):
        """Too short to judge memory: the allocator is still warming up."""
        self.soak(50 if machine.production() else 500)

    @slow
    @deadline(4 * 3600)
    def test_full(self):
        default = 1000 if machine.production() else 100_000
        growth = self.soak(int(os.environ.get("SOAK_OPERATIONS") or default))
        self.assertLess(growth, MEMORY_SLACK_BYTES)
