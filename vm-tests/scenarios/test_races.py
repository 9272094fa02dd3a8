"""Requests that meet, overload, and an idle daemon. The pool is on."""

import collections
import itertools
import os
import signal
import threading
import time

from harness import (
    MIB,
    NO_POOL,
    OPS,
    Scenario,
    artifact_read,
    bash,
    deadline,
    exec_argv,
    fresh,
    host_only,
    in_background,
    run_path,
    slow,
    slow_in_guest,
    wait_for,
)

# By the cancel's answer, whether the program was started, and the signal that ended it.
MOMENTS = {
    ("unknown", False, None): "before the dispatch",
    ("cancelled", False, None): "starting",
    ("cancelled", True, signal.SIGKILL): "running",
}


def together(*calls):
    """Starts the calls at the same moment, and returns what each gave."""
    barrier = threading.Barrier(len(calls))

    def call_after_barrier(call):
        barrier.wait()
        return call()

    answers = [in_background(call_after_barrier, call) for call in calls]
    return [answer.result() for answer in answers]


class Races(Scenario):
    def cancel_after(self, supervisor, seconds):
        """The result must fit the moment that the cancel met, which this returns."""
        request = exec_argv(["sleep", "600"])
        answer = supervisor.submit(request, until=None)
        time.sleep(seconds)
        said, result = supervisor.cancel(request), answer.result()
        self.assert_result(result, status="cancelled", reason="cancelled", exitCode=None)
        self.assert_cleaned_up(result)
        seen = (said, result["startedAt"] is not None, result["signal"])
        self.assertIn(seen, MOMENTS)
        return MOMENTS[seen]

    def cancels_spread_over_the_start(self, supervisor, parked):
        """Each sweep waits longer and longer, until it meets a running program.

        Returns the kinds of start that the daemon counted.
        """

        def wait_for_the_pool():
            wait_for(lambda: supervisor.metrics()["sandbox_parked"] >= parked, "the pool to fill")

        wait_for_the_pool()
        began = time.monotonic()
        self.assert_ok(supervisor.run(exec_argv(["true"])))
        stride, met = (time.monotonic() - began) / 50, []

        while len(met) < 200 or "starting" not in met:
            self.assertLess(len(met), 2000, "no cancel came between a dispatch and its GO")
            for step in itertools.count():
                wait_for_the_pool()
                met.append(self.cancel_after(supervisor, step * stride))
                if met[-1] == "running":
                    break
        self.assert_ok(supervisor.run(exec_argv(["true"])))
        supervisor.assert_nothing_remains()
        counts = supervisor.metrics()
        return {k for k in ("warm", "cold") if counts.get(f'sandbox_starts_total{{start="{k}"}}')}

    @slow_in_guest
    @deadline(900)
    def test_200_cancels_spread_over_a_warm_start(self):
        starts = self.cancels_spread_over_the_start(self.start_supervisor(), parked=2)
        self.assertEqual(starts, {"warm"})

    @slow_in_guest
    @deadline(900)
    def test_200_cancels_spread_over_a_cold_start(self):
        starts = self.cancels_spread_over_the_start(self.start_supervisor(config=NO_POOL), parked=0)
        self.assertEqual(starts, {"cold"})

    @host_only
    def test_a_cancel_before_its_dispatch(self):
        request = bash("echo ran >mark")
        self.assertEqual(self.supervisor.cancel(request), "unknown")
        self.assert_result(self.supervisor.run(request), status="cancelled", startedAt=None)
        self.assertEqual(self.supervisor.artifacts(request["runId"]), [])

    @host_only
    def test_a_cancel_after_the_end(self):
        request = bash("echo ran")
        result = self.run_ok(request)
        self.assertEqual([self.supervisor.cancel(request) for _ in range(2)], ["finished"] * 2)
        self.assertEqual(self.supervisor.run(request), result)

    @host_only
    def test_a_cancel_at_the_end_agrees_with_the_result(self):
        supervisor = self.supervisor
        for step in range(50):
            request = bash("echo ran >mark")
            answer = supervisor.submit(request, until=None)
            time.sleep(step * 0.0004)
            said, status = supervisor.cancel(request), answer.result()["status"]
            self.assertEqual(status, "ok" if said == "finished" else "cancelled", said)
            stored = [artifact["path"] for artifact in supervisor.artifacts(request["runId"])]
            kept_apart = ([], [f".partial/{request['id']}/mark"])
            self.assertIn(stored, (["mark"],) if status == "ok" else kept_apart)

    @host_only
    def test_the_same_dispatch_twice_at_once_runs_once(self):
        supervisor = self.supervisor
        for _ in range(20):
            request = bash("echo $SRANDOM")
            first, *others = together(*[lambda r=request: supervisor.run(r)] * 4)
            self.assert_ok(first)
            self.assertEqual(others, [first] * 3)

    @host_only
    def test_two_dispatches_under_one_id_at_once(self):
        supervisor = self.supervisor
        for _ in range(20):
            requests = [
                bash(f"echo {n}", run="shared", id=name) for name in [fresh("op")] for n in "ab"
            ]
            answers = together(*(lambda r=request: supervisor.post(r) for request in requests))
            self.assertEqual(sorted(answer.status for answer in answers), [200, 409])

    @host_only
    def test_store_writes_against_a_delete(self):
        supervisor, run, content = self.supervisor, fresh("run"), os.urandom(100_000)
        for _ in range(40):
            _, result, read, _ = together(
                lambda: supervisor.upload(run, "put", content),
                lambda: supervisor.run(bash("echo a >a; echo b >b", run=run)),
                lambda: supervisor.artifact("GET", run, "put").expect(200, 404),
                lambda: supervisor.request("DELETE", run_path(run)).expect(200, 409),
            )
            self.assert_ok(result)
            self.assertTrue(read.status == 404 or read.body == content)
            stored = {
                a["path"]: supervisor.download(run, a["path"]) for a in supervisor.artifacts(run)
            }
            self.assertEqual(stored.pop("put", content), content)
            self.assertIn(stored, ({}, {"a": b"a\n", "b": b"b\n"}), "all or none")

    @host_only
    def test_a_run_deleted_twice_at_once(self):
        supervisor = self.supervisor
        for _ in range(20):
            supervisor.upload(run := fresh("run"), "file", b"")
            answers = together(*[lambda r=run: supervisor.request("DELETE", run_path(r))] * 2)
            self.assertEqual([answer.status for answer in answers], [200, 200])


class Load(Scenario):
    def test_ten_times_the_capacity(self):
        supervisor = self.start_supervisor(
            config={"admission": {"maxConcurrent": 4, "maxQueued": 6}}
        )
        requests = [exec_argv(["sleep", "600"]) for _ in range(100)]
        answers = [in_background(supervisor.post, request) for request in requests]
        wait_for(lambda: sum(answer.done() for answer in answers) >= 90, "90 refusals")
        held = [r for r, answer in zip(requests, answers, strict=True) if not answer.done()]
        for refusal in (answer.result() for answer in answers if answer.done()):
            self.assert_refused(refusal, 503, "at_capacity")
            self.assertGreater(int(refusal.headers["Retry-After"]), 0)

        def states():
            return collections.Counter(map(supervisor.state, held))

        wait_for(lambda: states() == {"running": 4, "queued": 6}, "4 to run and 6 to wait")
        self.assertTrue(supervisor.health()["checks"])
        self.assertEqual([supervisor.cancel(request) for request in held], ["cancelled"] * 10)
        self.assertEqual(sum(answer.result().status == 200 for answer in answers), 10)
        self.assert_ok(supervisor.run(exec_argv(["true"])))
        supervisor.assert_nothing_remains()

    @host_only
    def test_results_that_nobody_reads_are_bounded(self):
        admission = {"maxRequestBytes": 8 * MIB, "resultCacheBytes": MIB}
        supervisor = self.start_supervisor(config={"admission": admission})
        supervisor.upload("run", "big", b"x" * 4 * MIB)
        unread = []
        for _ in range(3):
            connection = supervisor.send("POST", OPS, artifact_read("big", run="run"))
            self.addCleanup(connection.close)
            unread.append(connection.getresponse())
        self.assertEqual([answer.status for answer in unread], [200] * 3)
        request = exec_argv(["true"])
        refusal = self.assert_refused(supervisor.post(request), 503, "at_capacity")
        self.assertIn("not been read", refusal["message"])
        unread[0].read()
        wait_for(lambda: supervisor.post(request).status == 200, "room for a result")

    @host_only
    def test_repeats_whose_callers_left_are_bounded(self):
        supervisor, request = self.supervisor, exec_argv(["sleep", "600"])
        answer = supervisor.submit(request)
        for _ in range(1100):
            supervisor.send("POST", OPS, request).close()
        self.assert_refused(supervisor.post(request), 503, "at_capacity")
        self.assertEqual(supervisor.cancel(request), "cancelled")
        self.assertEqual(answer.result(), supervisor.run(request))

    def sleep_on_an_idle_daemon(self, seconds):
        """bubblewrap dies with the thread that started it, and tokio lets idle ones go at 10 s."""
        supervisor = self.start_supervisor()
        wait_for(supervisor.footprint.parked, "the pool to fill")
        warm, cold = (exec_argv(["sleep", str(seconds)], profile=p) for p in ("default", "small"))
        for result in together(lambda: supervisor.run(warm), lambda: supervisor.run(cold)):
            self.assert_ok(result)
            self.assertGreaterEqual(result["durationMs"], seconds * 1000)

    @host_only
    def test_sleep_outlasts_the_daemons_idle_threads(self):
        self.sleep_on_an_idle_daemon(12)

    @slow
    def test_a_minute_of_sleep_on_an_idle_daemon(self):
        self.sleep_on_an_idle_daemon(60)
