"""Output as NDJSON while the program runs, and the two ways to meet the output cap."""

import base64
import hashlib
import json

from harness import MIB, OPS, Scenario, bash, exec_argv, host_only, python, wait_for

NDJSON = {"Accept": "application/x-ndjson"}


def joined(lines, stream):
    chunks = [line for line in lines if line.get("stream") == stream]
    decode = {"utf8": str.encode, "base64": base64.b64decode}
    return b"".join(decode[chunk["encoding"]](chunk["data"]) for chunk in chunks)


class Streaming(Scenario):
    def test_the_first_line_arrives_while_the_program_runs(self):
        request = bash("echo first; sleep 600", allow=["sleep"])
        lines = self.supervisor.stream(request)
        self.assertEqual(next(lines), {"stream": "stdout", "data": "first\n", "encoding": "utf8"})
        self.assertEqual(self.supervisor.cancel(request), "cancelled")
        [last] = lines
        self.assert_result(last["result"], status="cancelled", stdoutBytes=6, stdout=None)

    @host_only
    def test_python_is_not_buffered(self):
        request = python("import time; print('first'); time.sleep(600)")
        lines = self.supervisor.stream(request)
        self.assertTrue(next(lines)["data"].startswith("first"))
        self.supervisor.cancel(request)
        self.assertEqual(list(lines)[-1]["result"]["status"], "cancelled")

    @host_only
    def test_the_result_vouches_for_more_than_fits_inline(self):
        script = "yes é€ | head -c 3000000; printf '\\377\\0' >&2"
        *chunks, last = self.supervisor.stream(bash(script, allow=["yes", "head"]))
        out = joined(chunks, "stdout")
        self.assertEqual(out, "é€\n".encode() * 500_000)
        self.assertEqual(joined(chunks, "stderr"), b"\xff\0")
        digest = "sha256:" + hashlib.sha256(out).hexdigest()
        self.assert_ok(last["result"], stdout=None, stdoutBytes=len(out), stdoutHash=digest)

    @host_only
    def test_a_denial_is_one_line(self):
        [line] = self.supervisor.stream(exec_argv(["true"], profile="absent"))
        self.assert_result(line["result"], status="denied", reason="unknown_profile")

    @host_only
    def test_a_stream_has_a_cap_too(self):
        supervisor = self.start_supervisor(profiles={"capped": {"limits": {"streamMaxBytes": MIB}}})
        *chunks, last = supervisor.stream(exec_argv(["yes"], profile="capped"))
        self.assertEqual(len(joined(chunks, "stdout")), MIB)
        self.assert_result(last["result"], status="error", reason="output_cap_exceeded")

    @host_only
    def test_a_reader_that_stalls_neither_grows_the_daemon_nor_extends_the_deadline(self):
        supervisor = self.start_supervisor()
        before = supervisor.memory_bytes()
        request = bash("printf %030000000d 0; sleep 600", allow=["sleep"], timeoutMs=3000)
        connection = supervisor.send("POST", OPS, request, NDJSON)
        self.addCleanup(connection.close)
        wait_for(lambda: supervisor.state(request) == "finished", "the deadline")
        self.assertLess(supervisor.memory_bytes() - before, 16 * MIB)
        supervisor.assert_nothing_remains()
        last = json.loads(connection.getresponse().read().splitlines()[-1])
        self.assert_result(last["result"], status="timeout")

    @host_only
    def test_a_reader_that_leaves_does_not_cancel(self):
        request = bash("echo first; seq 500000; echo done >mark", allow=["seq"])
        lines = self.supervisor.stream(request)
        next(lines)
        lines.close()
        wait_for(lambda: self.supervisor.state(request) == "finished", "the end")
        self.assertEqual(self.supervisor.download(request["runId"], "mark"), b"done\n")


@host_only
class OutputCap(Scenario):
    def test_exactly_the_cap_is_not_too_much(self):
        self.run_ok(bash("printf 12345; printf 67890 >&2", stdioMaxBytes=10), truncated=False)

    def test_both_streams_count_together(self):
        result = self.supervisor.run(bash("printf 12345; printf 678901 >&2", stdioMaxBytes=10))
        self.assert_result(result, status="error", reason="output_cap_exceeded", truncated=True)

    def test_truncate_keeps_the_start_and_the_end(self):
        whole = "".join(f"{n}\n" for n in range(1, 200_001))
        request = exec_argv(["seq", "200000"], stdioMaxBytes=1000, onOutputCap="truncate")
        result = self.run_ok(request, truncated=True, limitsHit=["stdio"], stdoutBytes=len(whole))
        self.assertLessEqual(len(result["stdout"]), 1000)
        self.assertEqual(result["stdout"][:200], whole[:200])
        self.assertEqual(result["stdout"][-200:], whole[-200:])
