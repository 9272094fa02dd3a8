"""The same dispatch gets the first answer: after other work, after a crash, and in either form."""

import base64
import hashlib
import json
import os
import signal
import stat
import time

from harness import (
    MIB,
    OPS,
    Scenario,
    bash,
    exec_argv,
    fresh,
    host_only,
    in_background,
    run_path,
    slow,
    wait_for,
)
from harness.site import open_site

DECODE = {"utf8": str.encode, "base64": base64.b64decode}
# More than stays in memory, different each time, and on stderr not text.
NOISY = r"""echo $SRANDOM; seq 100000; echo '"é\'; printf "\377$SRANDOM" >&2; seq 30000 >&2"""
SEGMENT_LIFE_S = 615


def noisy(then="", **fields):
    return bash(f"{NOISY}; {then}", allow=["seq", "sleep"], **fields)


def delivered(lines):
    """The bytes of stdout and of stderr, and the result, whose hashes they must have."""
    *chunks, last = lines
    result, both = last.get("result", last), []
    for name in ("stdout", "stderr"):
        own = [(c["encoding"], c["data"]) for c in chunks if c["stream"] == name]
        own.append((result[f"{name}Encoding"], result[name] or ""))
        both.append(b"".join(DECODE[encoding](data) for encoding, data in own))
        assert result[f"{name}Hash"] == f"sha256:{hashlib.sha256(both[-1]).hexdigest()}", name
    return *both, result | {"stdout": None, "stderr": None}


def kept(supervisor):
    return list((supervisor.root / "results").iterdir())


def end_sleep(supervisor):
    os.kill(supervisor.wait_for_program("sleep").pid, signal.SIGTERM)


class AfterACrash(Scenario):
    def test_results_come_back_and_what_was_cut_off_does_not_run_again(self):
        supervisor = self.start_supervisor()
        first = supervisor.run(inline := bash("echo $SRANDOM"))
        output = delivered(supervisor.stream(streamed := noisy()))
        script = "echo ran >>../state/count; sleep 600"
        supervisor.submit(cut_off := bash(script, allow=["sleep"], state=True))
        supervisor.wait_for_program("sleep")
        supervisor.stop(signal.SIGKILL)

        unknown = supervisor.start().run(cut_off)
        self.assert_result(unknown, status="error", reason="supervisor_stopped", exitCode=None)
        self.assertEqual(unknown["extensions"], {"endUnknown": True})
        self.assertFalse(any(unknown["cleanup"].values()))
        count = supervisor.get(f"{run_path(cut_off['runId'])}/state/count")
        self.assertEqual(count.body, b"ran\n")
        for number in (signal.SIGKILL, signal.SIGTERM):
            supervisor.stop(number)
            self.assertEqual(supervisor.start().run(inline), first)
            self.assertEqual(supervisor.run(cut_off), unknown)
            self.assertEqual(delivered(supervisor.stream(streamed)), output)
        self.assert_refused(supervisor.post(inline | {"timeoutMs": 5}), 409, "duplicate_id")


@host_only
class OnTheSocket(Scenario):
    def test_later_results_push_none_out(self):
        supervisor = self.start_supervisor(config={"admission": {"resultCacheBytes": 100_000}})
        requests = [bash("printf %0200000d $SRANDOM") for _ in range(8)]
        results = [supervisor.run(request) for request in requests]
        self.assertEqual([supervisor.run(request) for request in requests], results)

    def test_a_repeat_has_all_the_output_whenever_and_however_it_asks(self):
        supervisor, request = self.supervisor, noisy("sleep 600; echo last")
        first = in_background(delivered, supervisor.stream(request))
        supervisor.wait_for_program("sleep")
        during = supervisor.stream(request)
        early = next(during)
        whole = supervisor.send("POST", OPS, request)
        self.addCleanup(whole.close)
        end_sleep(supervisor)
        self.assertTrue(first.result()[0].endswith('100000\n"é\\\nlast\n'.encode()))
        self.assertEqual(delivered([early, *during]), first.result())
        self.assertEqual(delivered([json.load(whole.getresponse())]), first.result())
        self.assertEqual(delivered(supervisor.stream(request)), first.result())
        self.assertEqual(delivered([supervisor.run(request)]), first.result())

    def test_a_stream_that_went_to_a_file_stays_out_of_a_repeat(self):
        *_, last = self.supervisor.stream(request := bash("echo 1; echo 2 >&2", stdoutTo="log"))
        self.assertEqual(self.supervisor.run(request), last["result"] | {"stderr": "2\n"})

    def test_a_reader_that_takes_nothing_does_not_hold_the_program_up(self):
        lines = self.supervisor.stream(request := exec_argv(["seq", "1000000"]))
        first = next(lines)
        wait_for(lambda: self.supervisor.state(request) == "finished", "the end")
        self.supervisor.request("DELETE", run_path(request["runId"])).expect(200)
        stdout, _, result = delivered([first, *lines])
        self.assert_ok(result, stdoutBytes=len(stdout))

    def test_deleting_a_run_erases_its_results_and_keeps_their_ids(self):
        supervisor, secret, run = self.start_supervisor(), fresh("secret"), fresh("run")
        requests = [bash(f"echo {secret}; seq {n}", allow=["seq"], run=run) for n in (1, 200_000)]
        supervisor.run(requests[0])
        list(supervisor.stream(requests[1]))
        neighbour = supervisor.run(other := bash("echo $SRANDOM", run=run, org="other"))

        def holding():
            return [file for file in kept(supervisor) if secret.encode() in file.read_bytes()]

        self.assertEqual([stat.S_IMODE(file.stat().st_mode) for file in holding()], [0o600] * 2)
        supervisor.request("DELETE", run_path(run)).expect(200)
        self.assertEqual(holding(), [])
        for _ in range(2):
            for request in requests:
                self.assert_refused(supervisor.post(request), 410, "result_expired")
            self.assertEqual(supervisor.run(other), neighbour)
            supervisor.stop()
            supervisor.start()

    def test_an_idle_daemon_removes_results_after_ten_minutes(self):
        supervisor = self.start_supervisor()
        first = delivered(supervisor.stream(request := noisy()))
        supervisor.stop()
        segments = sorted(file for file in kept(supervisor) if file.suffix == ".journal")
        for index, file in enumerate(segments):
            file.rename(file.with_stem(str(int(time.time()) - SEGMENT_LIFE_S + 2 + index)))
        supervisor.start()
        wait_for(lambda: not kept(supervisor), "the results to go")
        self.assertNotEqual(delivered(supervisor.stream(request)), first)

    def test_an_org_that_fills_its_share_stops_only_itself_and_loses_no_result(self):
        supervisor = self.start_supervisor(config={"admission": {"resultDiskBytes": 2 * MIB}})
        theirs = supervisor.run(other := bash("echo $SRANDOM"))
        flood = exec_argv(["yes", "x" * 100], org="greedy")
        output = delivered(supervisor.stream(flood))
        self.assert_result(output[2], status="error", reason="store_full")
        self.assertLess(sum(file.stat().st_size for file in kept(supervisor)), 4 * MIB)
        refused = supervisor.post(later := bash("true", org="greedy"))
        self.assertIn(
            "resultDiskBytes", self.assert_refused(refused, 503, "at_capacity")["message"]
        )
        self.assertEqual(delivered(supervisor.stream(flood)), output)
        self.assertEqual(supervisor.run(other), theirs)
        self.assert_ok(supervisor.run(bash("true")))
        supervisor.request("DELETE", run_path(flood["runId"], "greedy")).expect(200)
        self.assert_ok(supervisor.run(later))

    def test_where_nothing_can_be_written_nothing_starts_and_results_stay_in_memory(self):
        supervisor = self.start_supervisor()
        running = supervisor.submit(request := bash("sleep 600; echo $SRANDOM", allow=["sleep"]))
        supervisor.wait_for_program("sleep")
        (supervisor.root / "results").rename(supervisor.root / "away")
        result = supervisor.run(bash("echo ran"))
        self.assert_result(result, reason="store_full", startedAt=None, stdout="")
        end_sleep(supervisor)
        self.assert_ok(running.result())
        self.assertEqual(supervisor.run(request), running.result())


@host_only
class ThroughAGateway(Scenario):
    def test_a_repeat_has_all_the_output_though_the_first_gateway_was_killed(self):
        _, _, gateway = open_site(self, self.supervisor)
        first = gateway.stream(request := noisy("sleep 600; echo last"))
        next(first)
        gateway.stop(signal.SIGKILL)
        first.close()
        gateway.start()
        during = gateway.stream(request)
        early = next(during)
        end_sleep(self.supervisor)
        output = delivered([early, *during])
        self.assertTrue(output[0].endswith(b"last\n"))
        self.assertEqual(delivered(gateway.stream(request)), output)
        self.assertEqual(delivered([gateway.run(request)]), output)
        self.assertEqual(gateway.trail(request), ["requested", "completed"])

    def test_an_end_that_nobody_asks_for_is_recorded(self):
        site, _, gateway = open_site(self, self.supervisor)
        in_background(gateway.post, request := bash("sleep 600; echo >made", allow=["sleep"]))
        self.supervisor.wait_for_program("sleep")
        gateway.stop(signal.SIGKILL)
        end_sleep(self.supervisor)
        wait_for(lambda: self.supervisor.state(request) == "finished", "the end")
        gateway.start()
        wait_for(lambda: gateway.trail(request) == ["requested", "completed"], "the event")
        self.assertIn("1 signatures", site.must("ledger", "verify"))
        self.assert_ok(gateway.run(request))

    def test_a_crash_of_the_host_ends_in_signed_evidence(self):
        supervisor = self.start_supervisor()
        site, _, gateway = open_site(self, supervisor)
        lost = in_background(gateway.post, request := exec_argv(["sleep", "600"]))
        supervisor.wait_for_program("sleep")
        supervisor.stop(signal.SIGKILL)
        self.assert_refused(lost.result(), 502, "worker_unavailable")
        supervisor.start()
        wait_for(lambda: gateway.events(request)[-1]["evidence"], "the event")
        self.assert_result(gateway.events(request)[-1], reason="supervisor_stopped")
        self.assert_refused(gateway.post(request), 502, "operation_failed")
        site.must("ledger", "verify")

    @slow
    def test_a_reader_that_is_behind_past_every_deadline_gets_all(self):
        _, _, gateway = open_site(self, self.supervisor, {"queueSeconds": 1})
        script = "printf %030000000d 0"
        lines = gateway.stream(request := bash(script, timeoutMs=8000))
        first = next(lines)
        # The gateway leaves an operation to its own reader for ten seconds.
        wait_for(lambda: gateway.trail(request) == ["requested", "completed"], "the event")
        stdout, _, result = delivered([first, *lines])
        self.assert_ok(result)
        self.assertEqual(len(stdout), 30_000_000)
        self.assertEqual(gateway.trail(request), ["requested", "completed"])
