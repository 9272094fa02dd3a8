"""A program is blamed for the limits that it reached, and for nothing else."""

import os
from pathlib import Path

from harness import (
    MIB,
    Scenario,
    alone,
    bash,
    deadline,
    exec_argv,
    fresh,
    guest_only,
    host_only,
    python,
    slow,
    wait_for,
)

PROFILES = {
    "tiny": {"limits": {"workspaceOutputMaxBytes": MIB, "stateMaxBytes": 4 * MIB}},
    "slow_disk": {"limits": {"ioBytesPerSecond": MIB}},
    "slow_cpu": {"limits": {"cpuMax": "10000 100000"}},
}


def perl(code, **fields):
    return exec_argv(["perl", "-e", code], **fields)


def write(mib, path="/tmp/f", **fields):
    return exec_argv(["dd", "if=/dev/zero", f"of={path}", "bs=1M", f"count={mib}"], **fields)


def hold(mib, **fields):
    return exec_argv(["dd", "if=/dev/zero", "of=/dev/null", f"bs={mib}M", "count=1"], **fields)


@guest_only
class Memory(Scenario):
    def writes_past_its_memory(self, runs):
        for index in range(runs):
            mib = (32, 64)[index % 2]
            limits = {"memoryMaxBytes": mib * MIB}
            result = self.run_ok(write(mib + 16, profile="judge", limits=limits), limitsHit=[])
            self.assertLess(result["usage"]["memoryPeakBytes"], 8 * MIB)

    def test_writing_a_file_is_no_overrun(self):
        self.writes_past_its_memory(4)

    @slow
    @deadline(3600)
    def test_nor_in_a_hundred_runs(self):
        self.writes_past_its_memory(100)

    def test_one_that_just_fits_is_not_stalled_and_one_that_does_not_is_killed(self):
        # Held at a fixed mark, each would take minutes.
        fields = {"profile": "judge", "limits": {"memoryMaxBytes": 64 * MIB}, "timeoutMs": 20_000}
        usage = self.run_ok(hold(61, **fields))["usage"]
        self.assertIn(usage["memoryPeakBytes"], range(61 * MIB, 64 * MIB + 1))
        result = self.supervisor.run(hold(200, **fields))
        self.assert_result(result, reason="memory_limit_exceeded")
        for figure in ("memoryPeakBytes", "maxRssBytes"):
            self.assertIn(result["usage"][figure], range(52 * MIB, 68 * MIB), figure)

    def test_a_kill_for_the_hosts_memory_is_not_its_fault(self):
        supervisor = self.start_supervisor(config={"pool": {"max": 0}})
        (branch,) = Path(supervisor.footprint.cgroup).glob("sandboxes-*")
        (branch / "memory.max").write_text(str(32 * MIB))
        result = supervisor.run(hold(100, profile="judge"))
        self.assert_result(result, status="error", reason="host_out_of_memory", limitsHit=[])


@host_only
class MemoryOfSeveral(Scenario):
    def test_the_peak_is_that_of_all_processes_together(self):
        code = "import os, time; child = os.fork(); data = b'x' * (40 << 20); time.sleep(1); child and os.wait()"  # noqa: E501
        usage = self.run_ok(python(code))["usage"]
        self.assertIn(usage["memoryPeakBytes"], range(80 * MIB, 110 * MIB))
        self.assertIn(usage["maxRssBytes"], range(40 * MIB, 60 * MIB))


@guest_only
class Quotas(Scenario):
    settings = {"profiles": PROFILES}

    def test_a_quota_that_refused_nothing_is_not_blamed(self):
        for script in ("echo hi >report", "head -c 900K /dev/zero >report"):
            request = bash(f"{script}; exit 1", allow=["head"], profile="tiny")
            self.run_ok(request, exitCode=1, limitsHit=[])

    def test_nor_is_a_full_state_that_is_left_alone_or_emptied(self):
        fields = {"run": fresh("run"), "state": True, "profile": "tiny"}
        result = self.supervisor.run(write(8, "../state/f", **fields))
        self.assert_result(result, reason="workspace_quota_exceeded", limitsHit=["state"])
        for script in ("echo hi >report", "rm ../state/f"):
            self.run_ok(bash(f"{script}; exit 1", allow=["rm"], **fields), exitCode=1, limitsHit=[])

    def test_a_refusal_that_leaves_no_trace_is_named(self):
        unnamed = 'open F, "+>", undef; syswrite F, "x" x 65536 or exit $! + 0 for 1..200'
        for limit, request in [
            ("workspace", perl(unnamed, profile="small")),
            ("output", exec_argv(["fallocate", "-l", "9M", "f"], profile="small")),
            ("shm", write(9, "/dev/shm/f", profile="small")),
        ]:
            result = self.supervisor.run(request)
            self.assert_result(result, reason="workspace_quota_exceeded", limitsHit=[limit])

    def test_a_timeout_names_the_rate_that_caused_it(self):
        direct = ["dd", "if=/dev/zero", "of=/tmp/f", "bs=256k", "count=999", "oflag=direct"]
        for key, request in [
            ("ioBytesPerSecond", exec_argv(direct, profile="slow_disk", timeoutMs=2000)),
            ("cpuMax", bash("while :; do :; done", profile="slow_cpu", timeoutMs=2000)),
        ]:
            result = self.supervisor.run(request)
            self.assert_result(result, reason="timeout")
            self.assertIn(key, result["message"])


@alone
@host_only
class Neighbours(Scenario):
    def all_succeed(self, code, timeout_ms):
        requests = [python(code, profile="judge", timeoutMs=timeout_ms) for _ in range(64)]
        for answer in [self.supervisor.submit(request) for request in requests]:
            self.assert_ok(answer.result())

    def test_they_cause_no_timeout(self):
        self.all_succeed("sum(range(10**7))", 2000)

    @slow
    @deadline(3600)
    def test_nor_in_a_hundred_runs(self):
        for _ in range(100):
            self.all_succeed("sum(range(10**7))", 2000)

    def test_nor_when_all_wake_at_once(self):
        self.all_succeed("import time; time.sleep(-time.time() % 3); sum(range(10**7))", 5000)

    def test_operations_that_wait_all_run_and_long_ones_let_a_short_one_in(self):
        cpus = len(os.sched_getaffinity(0))
        waiting = [exec_argv(["sleep", "600"], profile="judge") for _ in range(63 - min(cpus, 8))]
        busy = [bash("while :; do :; done", profile="judge") for _ in range(min(cpus, 8))]
        answers = [self.supervisor.submit(request) for request in waiting + busy]
        wait_for(lambda: all(map(self.is_running, waiting + busy)), "all to start")
        self.run_ok(exec_argv(["true"], profile="judge"))
        for request, answer in zip(waiting + busy, answers, strict=True):
            self.supervisor.cancel(request)
            self.assert_result(answer.result(), status="cancelled")

    def is_running(self, request):
        route = "/v1/sandbox/runs/{orgId}/{runId}/ops/{id}".format(**request)
        return self.supervisor.get(route).json.get("state") == "running"
