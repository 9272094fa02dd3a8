"""Repeat-safe ids, cancel, the queue and the drain on SIGTERM."""

import json
import os
import signal

from harness import (
    OPS,
    Scenario,
    bash,
    exec_argv,
    fresh,
    host_only,
    in_background,
    run_path,
    wait_for,
)


def sleeper(**fields):
    return exec_argv(["sleep", "600"], **fields)


def one_slot(**admission):
    return {"admission": {"maxConcurrent": 1, **admission}}


@host_only
class Ids(Scenario):
    def test_a_repeat_gets_the_first_result_however_it_is_spelt(self):
        request = bash("echo $SRANDOM")
        first = self.run_ok(request)
        respelt = json.dumps(request, indent=1, sort_keys=True).encode()
        self.assertEqual(self.supervisor.post(respelt).expect(200).json, first)
        status = self.supervisor.get(f"{run_path(request['runId'])}/ops/{request['id']}").json
        self.assertEqual(status, {"id": request["id"], "state": "finished", "result": first})

    def test_another_dispatch_under_the_same_id_is_refused(self):
        request = sleeper()
        other = bash("", run=request["runId"], id=request["id"])
        answer = self.supervisor.submit(request)
        self.assert_refused(self.supervisor.post(other), 409, "duplicate_id")
        self.supervisor.cancel(request)
        self.assert_result(answer.result(), status="cancelled")
        self.assert_refused(self.supervisor.post(other), 409, "duplicate_id")

    def test_an_id_is_free_in_another_run_and_another_org(self):
        name, run = fresh("op"), fresh("run")
        for index, scope in enumerate([{"run": run}, {}, {"run": run, "org": "other"}]):
            self.run_ok(bash(f"echo {index}", id=name, **scope), stdout=f"{index}\n")

    def test_a_caller_that_disconnects_does_not_cancel(self):
        request = bash("sleep 600; echo finished", allow=["sleep"])
        connection = self.supervisor.send("POST", OPS, request)
        sleep = self.supervisor.wait_for_program("sleep")
        connection.close()
        self.run_ok(exec_argv(["true"]))  # by now the daemon has seen it close
        os.kill(sleep.pid, signal.SIGTERM)
        self.run_ok(request, stdout="finished\n")


@host_only
class Cancel(Scenario):
    def test_an_id_in_two_runs_needs_a_scope(self):
        name = fresh("op")
        first, second = sleeper(id=name), sleeper(id=name)
        answers = [self.supervisor.submit(request) for request in (first, second)]
        bare = self.supervisor.request("POST", f"{OPS}/{name}/cancel")
        self.assert_refused(bare, 409, "ambiguous_id")
        self.assertEqual(self.supervisor.cancel(first | {"orgId": "other"}), "unknown")
        self.assertEqual(self.supervisor.cancel(first), "cancelled")
        self.assert_result(answers[0].result(), status="cancelled")
        self.assertEqual(self.supervisor.state(second), "running")
        self.supervisor.cancel(second)
        self.assert_result(answers[1].result(), status="cancelled")

    def test_by_id_alone_keeps_output_logs_and_partial_outputs(self):
        request = bash("echo a | tee out ../logs/log; sleep 600", allow=["sleep", "tee"])
        answer = self.supervisor.submit(request)
        self.supervisor.wait_for_program("sleep")
        cancel = self.supervisor.request("POST", f"{OPS}/{request['id']}/cancel").expect(200)
        self.assertEqual(cancel.json, {"id": request["id"], "state": "cancelled"})
        self.assert_result(answer.result(), status="cancelled", stdout="a\n")
        self.assertIn(self.supervisor.cancel(request), ("cancelled", "finished"))
        stored = [artifact["path"] for artifact in self.supervisor.artifacts(request["runId"])]
        self.assertEqual(stored, [f".logs/{request['id']}/log", f".partial/{request['id']}/out"])


@host_only
class Queue(Scenario):
    def test_callers_wait_in_order_and_the_deadline_counts_from_go(self):
        supervisor = self.start_supervisor(config=one_slot())
        blocker = exec_argv(["sleep", "600"], timeoutMs=4000)
        supervisor.submit(blocker)
        run = fresh("run")
        first = supervisor.submit(bash("echo 1 >n", run=run, timeoutMs=3000), until="queued")
        second = supervisor.submit(bash("echo 2 >n", run=run), until="queued")
        self.assert_ok(first.result())
        self.assert_ok(second.result())
        self.assertGreater(first.result()["usage"]["queuedMs"], 0)
        self.assertEqual(supervisor.download(run, "n"), b"2\n")

    def test_a_cancel_frees_a_place_in_a_full_queue(self):
        supervisor = self.start_supervisor(config=one_slot(maxQueued=1))
        blocker, queued, late = sleeper(), bash("echo ran"), bash("echo late")
        supervisor.submit(blocker)
        answer = supervisor.submit(queued, until="queued")
        self.assert_refused(supervisor.post(late), 503, "at_capacity")
        self.assertEqual(supervisor.cancel(queued), "cancelled")
        self.assert_result(answer.result(), status="cancelled", exitCode=None, startedAt=None)
        answer = supervisor.submit(late, until="queued")
        supervisor.cancel(blocker)
        self.assert_ok(answer.result(), stdout="late\n")

    def test_by_default_200_callers_at_once_are_served(self):
        requests = [exec_argv(["echo", str(n)]) for n in range(200)]
        answers = [in_background(self.supervisor.run, request) for request in requests]
        for n, answer in enumerate(answers):
            self.assert_ok(answer.result(), stdout=f"{n}\n")


class Drain(Scenario):
    def test_sigterm_lets_a_running_operation_finish_and_takes_no_more(self):
        supervisor = self.start_supervisor(config=one_slot(drainSeconds=200))
        answer = supervisor.submit(bash("sleep 600; echo finished", allow=["sleep"]))
        sleep = supervisor.wait_for_program("sleep")
        supervisor.daemon.signal(signal.SIGTERM)

        def refusing():
            try:
                return supervisor.post(exec_argv(["true"], profile="absent")).status == 503
            except OSError:
                return True

        wait_for(refusing, "the daemon to refuse new work")
        os.kill(sleep.pid, signal.SIGTERM)
        self.assert_ok(answer.result(), stdout="finished\n")
        self.assertEqual(supervisor.daemon.wait(), 0)
        self.assertEqual(supervisor.footprint.parked(), [])
        supervisor.assert_nothing_remains()

    def test_what_outlasts_the_drain_gets_a_result(self):
        supervisor = self.start_supervisor(config=one_slot(drainSeconds=1))
        answers = [supervisor.submit(sleeper()), supervisor.submit(sleeper(), until="queued")]
        supervisor.wait_for_program("sleep")
        self.assertEqual(supervisor.stop(), 0)
        for answer in answers:
            self.assert_result(answer.result(), status="error", reason="supervisor_stopped")
            self.assert_cleaned_up(answer.result())
        supervisor.assert_nothing_remains()
