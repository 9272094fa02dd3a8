"""Live sandboxes on the wire: commands, their streams and endings, the chain, and the lifetime."""

import hashlib
import json
import signal

from harness import (
    MIB,
    NO_POOL,
    Scenario,
    bash,
    exec_argv,
    fresh,
    guest_only,
    host_only,
    in_background,
    run_path,
    wait_for,
)
from harness.box import SANDBOXES, TOOL, open_sandbox, opened, with_output

UNSIGNED = ("stdout", "stderr", "message", "payload", "artifacts", "egress", "signature")
FOREVER = ["sleep", "3600"]


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def link(record):
    signed = {key: value for key, value in record.items() if key not in UNSIGNED}
    return digest(json.dumps(signed, sort_keys=True, separators=(",", ":")).encode())


class Live(Scenario):
    def open(self, api=None, **fields):
        box = opened(api or self.supervisor, **fields)
        if not api:
            self.addCleanup(box.close)
        return box

    def ending(self, receipt, **expected):
        self.assertEqual({key: receipt[key] for key in expected}, expected, receipt)

    def is_there(self, box, pid):
        return box.bash(f"kill -0 {int(pid)}")["exitCode"] == 0


class Commands(Live):
    def test_the_result_binds_every_command_through_the_chain(self):
        box = self.open()
        self.ending(box.bash("cat >/tmp/a; echo out; echo err >&2; exit 3", stdin="in"), exitCode=3)
        self.ending(box.run(["cat", "/tmp/a"]), stdout=b"in", status="ok")
        box.bash("echo kept >/workspace/output/file")
        job = box.start(FOREVER)
        result = box.close()
        self.ending(job.wait(), status="cancelled", signal=9)
        self.assert_ok(result)
        self.assert_cleaned_up(result)
        self.assertEqual(self.supervisor.download(result["runId"], "file"), b"kept\n")
        receipts = box.receipts()
        links = [link(record) for record in (box.opening, *receipts)]
        self.assertEqual([receipt["previous"] for receipt in receipts], links[:-1])
        closed = {"endedBy": "close", "receipts": 4, "head": links[-1], "openingLink": links[0]}
        self.assertEqual(result["extensions"]["live"], {"state": "closed", **closed})
        hashes = {"stdinHash": b"in", "stdoutHash": b"out\n", "stderrHash": b"err\n"}
        self.ending(receipts[0], **{key: digest(data) for key, data in hashes.items()})
        self.assertEqual(box.receipts(after=3), receipts[3:])
        self.assertEqual(box.status(), {"opening": box.opening, "result": result, "commands": []})
        error = self.assert_refused(box.try_run(["true"]), 410, "sandbox_ended")
        self.assertIn("closed", error["message"])

    def test_a_deadline_and_a_cancel_kill_one_command_whole(self):
        box = self.open()
        server = box.bash("sleep 3600 & echo $!")["stdout"]
        neighbour = box.start(["cat"], openStdin=True)
        job = box.start(["bash", "-c", "(setsid sleep 3600 & echo $! up); sleep 3600"])
        job.expect(b"up\n")
        job.control(cancel=True)
        cancelled = job.wait()
        self.ending(cancelled, status="cancelled", signal=9)
        self.assertFalse(self.is_there(box, cancelled["stdout"].split()[0]))
        self.ending(box.run(FOREVER, timeoutMs=50), status="timeout", reason="timeout")
        self.assertTrue(self.is_there(box, server))
        neighbour.write(b"alive", "close=true").expect(200)
        self.ending(neighbour.wait(), exitCode=0, stdout=b"alive")

    def test_a_terminal_has_a_size_and_takes_signals(self):
        box = self.open()
        script = "trap 'echo stopped; exit 5' INT; stty size; read; stty size; echo on; read"
        job = box.start(["bash", "-c", script], terminal={"rows": 24, "columns": 80})
        job.expect(b"24 80")
        job.control(resize={"rows": 30, "columns": 100})
        job.write(b"\n").expect(200)
        job.expect(b"30 100\r\non")
        job.control(signal=2)
        self.ending(job.wait(), exitCode=5)
        job = box.start(["cat"], terminal={"rows": 24, "columns": 80})
        job.write(b"no newline", "close=true").expect(200)
        self.ending(job.wait(), exitCode=0)


@host_only
class Requests(Live):
    def test_an_id_runs_once_and_its_output_can_be_had_again(self):
        box = self.open()
        script = "echo >>/tmp/count; seq 100000"
        first = box.try_run(["bash", "-c", script], id="once").expect(200).body
        again = box.try_run(["bash", "-c", script], id="once").expect(200).body
        lines = [json.loads(line) for line in first.splitlines()]
        self.assertEqual([json.loads(line) for line in again.splitlines()], lines)
        rest = self.supervisor.get(f"{box.path}/commands/once?from=2").expect(200).body
        self.assertEqual([json.loads(line) for line in rest.splitlines()], lines[2:])
        self.assertEqual(box.run(["cat", "/tmp/count"])["stdout"], b"\n")
        self.assert_refused(box.try_run(["true"], id="once"), 409, "duplicate_id", "id")
        self.assert_refused(self.supervisor.get(f"{box.path}/commands/never"), 404, "not_found")

    def test_a_command_goes_on_without_its_caller(self):
        box = self.open()
        job = box.start(["cat"], openStdin=True, stdin="a")
        job.leave()
        self.assertEqual(job.write(b"bc", "offset=1").expect(200).json, {"bytes": 3})
        self.assert_refused(job.write(b"x", "offset=9"), 400, "invalid_request", "offset")
        self.assertEqual(job.write(b"cd", "offset=2&close=true").expect(200).json, {"bytes": 4})
        lines = self.supervisor.get(job.path).expect(200).body.splitlines()
        self.ending(with_output(map(json.loads, lines)), stdout=b"abcd", stdinHash=digest(b"abcd"))
        self.assert_refused(job.write(b"late"), 409, "command_ended")

    def test_the_bound_cuts_and_does_not_kill(self):
        receipt = self.open().bash("seq 1000000; echo last", outputMaxBytes=1000)
        self.ending(receipt, status="ok", exitCode=0, truncated=True, limitsHit=["stdio"])
        self.assertEqual(len(receipt["stdout"]), 1000)
        self.assertRegex(receipt["stdout"], rb"(?s)^1\n2\n.*1000000\nlast\n$")

    def test_a_piped_command_waits_for_its_reader_and_ends_without_one(self):
        box = self.open()
        job = box.start(["yes"], piped=True)
        wait_for(lambda: b"S" in box.run(["ps", "-o", "s=", str(job.pid)])["stdout"], "a wait")
        job.leave()
        wait_for(lambda: not box.status()["commands"], "its end")
        (receipt,) = (one for one in box.receipts() if one["payload"]["argv"] == ["yes"])
        self.ending(receipt, status="cancelled")
        self.assertLess(receipt["stdoutBytes"], 16 * MIB)
        # The start of a character is not held back.
        job = box.start(["bash", "-c", r"printf 'a\303'; sleep 3600"], piped=True)
        job.expect(b"a\303")
        job.leave()

    def test_a_program_that_cannot_start_says_why(self):
        box = self.open()
        self.ending(box.run(["no-such"]), status="denied", reason="executable_not_found")
        self.ending(box.run(["true"], cwd="/no/such"), reason="handler_failed", exitCode=None)
        self.assert_refused(box.try_run(["true"], env={"A": "1"}), 400, "invalid_request", "env")
        self.assert_refused(box.try_run(["true"], cwd="relative"), 400, "invalid_request", "cwd")
        self.assert_refused(self.supervisor.post(open_sandbox()), 400, "invalid_request", "op")
        denied = self.supervisor.request("POST", SANDBOXES, open_sandbox(profile="none")).json
        self.assertEqual((denied["opening"], denied["result"]["reason"]), (None, "unknown_profile"))

    def test_background_output_is_dropped_and_a_late_child_is_heard(self):
        box = self.open()
        self.ending(box.bash("exec > >(cat); echo first; echo last"), stdout=b"first\nlast\n")
        box.bash("mkfifo /tmp/go /tmp/done; (read </tmp/go; seq 100000 && echo ok >/tmp/done) &")
        self.ending(box.bash("echo >/tmp/go; cat /tmp/done"), stdout=b"ok\n")

    def test_killing_everything_leaves_the_sandbox_usable(self):
        box = self.open()
        job = box.start(FOREVER)
        box.bash("kill -9 -1")
        self.ending(job.wait(), status="ok", signal=9)
        self.ending(box.run(["true"]), exitCode=0)

    def test_commands_beyond_the_bound_are_told_to_wait(self):
        box = self.open()
        jobs = [box.start(FOREVER) for _ in range(128)]
        self.assert_refused(box.try_run(["true"]), 503, "at_capacity")
        jobs[0].control(signal=15)
        self.ending(jobs[0].wait(), signal=15)
        self.ending(box.run(["true"]), exitCode=0)
        box.close()
        self.assertEqual({job.wait()["status"] for job in jobs[1:]}, {"cancelled"})


class Allowlist(Live):
    def test_a_list_holds_for_every_command_and_for_the_tool(self):
        fields = {"allowAll": False, "allow": ["/usr/bin/echo"]}
        if not self.open().opening["landlock"]["available"]:
            refused = self.supervisor.request("POST", SANDBOXES, open_sandbox(**fields)).json
            return self.assert_result(refused["result"], reason="executable_not_allowed")
        box = self.open(**fields)
        self.ending(box.run(["echo", "hi"]), stdout=b"hi\n")
        self.ending(box.run(["bash", "-c", ":"]), reason="executable_not_allowed")
        self.ending(box.run([TOOL, "env", "--", "bash", "-c", ":"]), exitCode=126)


@guest_only
class Limits(Live):
    def test_a_command_out_of_memory_does_not_take_the_sandbox(self):
        box = self.open(limits={"memoryMaxBytes": 32 * MIB})
        neighbour = box.start(["cat"], openStdin=True)
        hog = box.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=256M", "count=1"])
        self.ending(hog, reason="memory_limit_exceeded", signal=9, limitsHit=["memory"])
        neighbour.write(b"alive", "close=true").expect(200)
        self.ending(neighbour.wait(), status="ok", stdout=b"alive")
        self.assert_ok(box.close(), limitsHit=["memory"])

    def test_a_fork_bomb_is_cancelled_whole(self):
        box = self.open(limits={"pidsMax": 24})
        bomb = "import os, time\ntry:\n while os.fork(): pass\n"
        bomb += "except OSError: print('full')\nos.setsid() if os.getsid(0) != os.getpid() else 0\n"
        job = box.start(["python3", "-c", bomb + "time.sleep(3600)"])
        job.expect(b"full")
        self.ending(box.run(["true"]), reason="pids_limit_exceeded")
        job.control(cancel=True)
        self.ending(job.wait(), status="cancelled", limitsHit=["pids"])
        self.ending(box.bash("pgrep -c python3"), stdout=b"0\n")


@host_only
class Lifetime(Live):
    def ended(self, box):
        wait_for(lambda: self.supervisor.state(box.sent) == "finished", "its end")
        return box.status()["result"]

    def test_an_abandoned_sandbox_ends_by_itself(self):
        for fields, cause in (({"idleMs": 1}, "idle"), ({"timeoutMs": 1}, "lifetime")):
            with self.subTest(cause):
                box = self.open(**fields)
                self.assert_ok(result := self.ended(box))
                self.assertEqual(result["extensions"]["live"]["endedBy"], cause)
                error = self.assert_refused(box.try_run(["true"]), 410, "sandbox_ended")
                self.assertIn(cause, error["message"])

    def test_one_shot_operations_wait_for_its_state(self):
        run = fresh("run")
        box = self.open(run=run, state=True)
        box.bash("echo live >/workspace/state/a")
        second = self.supervisor.request("POST", SANDBOXES, open_sandbox(run=run, state=True))
        self.assert_refused(second, 409, "run_busy")
        requests = [bash(f"echo {n} >>../state/a", run=run, state=True) for n in range(3)]
        answers = [self.supervisor.submit(request, until="queued") for request in requests]
        box.close()
        for answer in answers:
            self.assert_ok(answer.result())
        kept = self.supervisor.get(f"{run_path(run)}/state/a").expect(200).body
        self.assertEqual(kept, b"live\n0\n1\n2\n")

    def test_it_takes_no_slot_and_has_bounds_of_its_own(self):
        config = {"admission": {"maxConcurrent": 1}, "live": {"max": 3, "maxPerOrg": 2}}
        supervisor = self.start_supervisor(config=config | NO_POOL)
        boxes = [self.open(supervisor), self.open(supervisor)]
        self.assert_ok(supervisor.run(exec_argv(["true"])))
        refused = supervisor.request("POST", SANDBOXES, open_sandbox())
        self.assert_refused(refused, 429, "org_limit")
        boxes.append(self.open(supervisor, org="other"))
        refused = supervisor.request("POST", SANDBOXES, open_sandbox(org="other"))
        self.assert_refused(refused, 503, "at_capacity")
        self.assertEqual(supervisor.metrics()["sandbox_open"], 3)
        boxes.pop(0).close()
        for box in [self.open(supervisor), *boxes]:
            box.close()
        supervisor.assert_nothing_remains()

    def test_a_stop_lets_a_command_finish_and_takes_no_more(self):
        supervisor = self.start_supervisor(config={"admission": {"drainSeconds": 600}})
        idle, busy = self.open(supervisor), self.open(supervisor)
        job = busy.start(["cat"], openStdin=True)
        stopped = in_background(supervisor.stop)
        result = wait_for(lambda: idle.status()["result"], "the idle one's end")
        self.assert_result(result, reason="supervisor_stopped")
        self.assert_refused(busy.try_run(["true"]), 503, "host_not_ready")
        job.write(b"done", "close=true")
        self.ending(job.wait(), status="ok", stdout=b"done")
        self.assertEqual(stopped.result(), 0)
        supervisor.assert_nothing_remains()


class Faults(Live):
    def strike(self, step, action):
        """Goes through a sandbox's life with a fault in it, and returns the result."""
        supervisor = self.new_supervisor(config=NO_POOL)
        supervisor.start({"SANDBOX_SUPERVISOR_FAULT": f"{step}:{action}"})
        request = open_sandbox()
        path = f"{run_path(request['runId'])}/sandboxes/{request['id']}"
        command = {"id": "c", "argv": ["bash", "-c", "sleep 3600 >/dev/null 2>&1 &"]}
        for route, body in ((SANDBOXES, request), (f"{path}/commands", command)):
            in_background(supervisor.request, "POST", route, body).exception()
        in_background(supervisor.request, "POST", f"{path}/close").exception()
        if action == "kill":
            self.assertEqual(supervisor.daemon.wait(), -signal.SIGKILL)
            supervisor.start()
        result = supervisor.get(path).expect(200).json["result"]
        supervisor.assert_nothing_remains()
        return result

    @host_only
    def test_a_failure_at_each_step(self):
        for step in ("Open", "Command", "Receipt", "Close"):
            with self.subTest(step):
                result = self.strike(step, "fail")
                self.assert_result(result, reason=None if step == "Command" else "handler_failed")
                self.assert_cleaned_up(result)

    @host_only
    def test_a_kill_at_each_step(self):
        for step in ("Open", "Command", "Close"):
            with self.subTest(step):
                self.assert_result(self.strike(step, "kill"), reason="supervisor_stopped")

    def test_a_kill_with_a_process_in_the_background(self):
        self.assert_result(self.strike("Receipt", "kill"), reason="supervisor_stopped")


@host_only
class OneShot(Scenario):
    def feed(self, request, data):
        path = f"{run_path(request['runId'])}/ops/{request['id']}/stdin?close=true"
        return self.supervisor.request("POST", path, data)

    def test_input_may_follow_the_dispatch(self):
        request = exec_argv(["cat"], stdin="first ", openStdin=True)
        answer = self.supervisor.submit(request)
        self.feed(request, b"second").expect(200)
        self.assert_ok(result := answer.result(), stdout="first second")
        self.assertEqual(result["extensions"]["stdinHash"], digest(b"first second"))

    def test_it_may_have_a_terminal(self):
        request = bash("stty size </dev/tty", allow=["stty"], terminal={"rows": 7, "columns": 9})
        self.run_ok(request, stdout="7 9\r\n")
