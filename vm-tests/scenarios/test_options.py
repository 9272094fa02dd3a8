"""The options of `exec_argv` that narrow its limits or redirect its streams."""

import hashlib

from harness import MIB, Scenario, bash, exec_argv, fresh, guest_only, host_only, python


class NarrowedLimits(Scenario):
    def test_the_stack(self):
        for asked, given in ((MIB + 1, MIB), (1 << 40, 8 * MIB)):
            script = "ulimit -s; ! ulimit -s unlimited"
            result = self.run_ok(bash(script, limits={"stackBytes": asked}))
            self.assert_result(result, stdout=f"{given >> 10}\n")
            self.assert_result(result["limits"], stackBytes=given)

    def test_a_program_may_raise_a_stack_that_the_dispatch_did_not_set(self):
        result = self.run_ok(bash("ulimit -s; ulimit -s unlimited; ulimit -s"))
        self.assert_result(result, stdout="8192\nunlimited\n")
        self.assert_result(result["limits"], stackBytes=8 * MIB)

    def test_cpu_time_counts_children_and_not_sleep(self):
        limits = {"cpuTimeMs": 1000}
        self.run_ok(exec_argv(["sleep", "1.5"], limits=limits))
        short_children = "while :; do (for ((i = 0; i < 2000; i++)); do :; done); done"
        result = self.supervisor.run(bash(short_children, limits=limits))
        self.assert_result(result, status="timeout", reason="cpu_time_exceeded")
        self.assert_result(result["limits"], **limits)

    @guest_only
    def test_memory_and_tasks_narrow_for_one_operation_and_never_widen(self):
        narrow = {"memoryMaxBytes": 32 * MIB, "pidsMax": 8}
        result = self.supervisor.run(python("b'x' * (64 << 20)", limits=narrow))
        self.assert_result(result, reason="memory_limit_exceeded")
        self.assert_result(result["limits"], **narrow)
        wide = {"memoryMaxBytes": 1 << 40, "pidsMax": 100_000}
        result = self.run_ok(python("b'x' * (64 << 20)", limits=wide))
        self.assert_result(result["limits"], memoryMaxBytes=512 * MIB, pidsMax=64)

    @host_only
    def test_a_limit_too_small_to_start_under_is_refused_by_name(self):
        for key in ("memoryMaxBytes", "pidsMax", "cpuTimeMs", "stackBytes"):
            answer = self.supervisor.post(exec_argv(["true"], limits={key: 0}))
            self.assert_refused(answer, 400, "invalid_request", f"args.limits.{key}")


class Redirection(Scenario):
    def test_streams_larger_than_the_inline_cap_come_from_and_go_to_artifacts(self):
        api, run, shared = self.supervisor, fresh("run"), fresh("run")
        content = bytes(range(256)) * 8192
        api.upload(shared, "in", content)
        streams = {"stdinFrom": {"path": "in", "run": shared}, "stdoutTo": "o/1", "stderrTo": "o/2"}
        result = self.run_ok(
            bash("cat; echo note >&2", allow=["cat"], run=run, **streams),
            stdout=None,
            stderr=None,
            stdoutBytes=len(content),
            stdoutHash=f"sha256:{hashlib.sha256(content).hexdigest()}",
        )
        self.assertEqual([entry["path"] for entry in result["artifacts"]], ["o/1", "o/2"])
        self.assertEqual([api.download(run, f"o/{n}") for n in "12"], [content, b"note\n"])

    def test_stdin_gives_no_way_to_change_its_artifact(self):
        api, run = self.supervisor, fresh("run")
        api.upload(run, "in", b"original")
        script = "cat /dev/stdin; chmod 666 /dev/stdin; echo x >&0; echo x >/proc/self/fd/0; :"
        result = api.run(bash(script, allow=["cat", "chmod"], run=run, stdinFrom="in"))
        self.assert_ok(result, stdout="original")
        self.assertEqual(api.download(run, "in"), b"original")
        self.run_ok(
            exec_argv(["stat", "-c", "%a", "../input/in"], run=run, inputs=["in"]), stdout="644\n"
        )

    @host_only
    def test_stdin_that_is_missing_or_a_folder_is_denied(self):
        run = fresh("run")
        self.supervisor.upload(run, "dir/file", b"")
        for path in ("typo", "dir"):
            result = self.supervisor.run(exec_argv(["cat"], run=run, stdinFrom=path))
            self.assert_result(result, status="denied", reason="artifact_not_found")

    @host_only
    def test_a_redirected_stream_is_kept_in_its_place_after_a_cancel(self):
        api, run = self.supervisor, fresh("run")
        dispatch = bash("echo so far; : >made; sleep 300", allow=["sleep"], run=run, stdoutTo="out")
        result = api.submit(dispatch)
        api.wait_for_program("sleep")
        api.cancel(dispatch)
        self.assert_result(result.result(), status="cancelled", stdout=None, stderr="")
        stored = [entry["path"] for entry in api.artifacts(run)]
        self.assertEqual(stored, [f".partial/{dispatch['id']}/made", "out"])
        self.assertEqual(api.download(run, "out"), b"so far\n")

    def test_the_output_quota_bounds_a_redirected_stream(self):
        result = self.supervisor.run(exec_argv(["yes"], profile="small", stdoutTo="out"))
        self.assert_result(result, status="error")
        self.assertIn("output", result["limitsHit"])
        self.assertIn(result["artifacts"][0]["bytes"], range(3 * MIB, 4 * MIB + 1))


@host_only
class Truncation(Scenario):
    def test_the_program_finishes_and_its_outputs_are_stored(self):
        script = "seq 100000; echo the error >&2; : >made; exit 3"
        dispatch = bash(script, allow=["seq"], stdioMaxBytes=1000, onOutputCap="truncate")
        result = self.run_ok(dispatch, exitCode=3, truncated=True, limitsHit=["stdio"])
        self.assert_result(result, stdoutBytes=588_895, stderr="the error\n")
        self.assertRegex(result["stdout"], r"(?s)^1\n2\n.*\n100000\n$")
        self.assertLessEqual(len(result["stdout"] + result["stderr"]), 1000)
        self.assertEqual(result["artifacts"][0]["path"], "made")

    def test_text_is_not_cut_inside_a_character(self):
        for cap in range(100, 104):
            dispatch = python("print('€' * 1000)", stdioMaxBytes=cap, onOutputCap="truncate")
            self.run_ok(dispatch, stdoutEncoding="utf8", truncated=True)
