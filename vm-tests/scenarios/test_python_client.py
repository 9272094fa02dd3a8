"""The Python client against a real daemon."""

import asyncio
import io
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from unittest import mock

from harness import MIB, Scenario, command, host_only, machine, needs, wait_for
from harness.clients import CLIENT_ENV, assert_a_killed_client_leaves_nothing, first_snippet

# isort: split
import sandbox_supervisor as sdk

WAIT = ["bash", "-c", "echo ready; sleep 600"]
SPAWNING = """
import multiprocessing

def double(number):
    return 2 * number

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [1, 2]))
"""


class WithClient(Scenario):
    @property
    def options(self):
        return {"socket": self.supervisor.socket, "development": not machine.production()}

    @cached_property
    def sandbox(self):
        return self.enterContext(sdk.Client(**self.options, manifest=self.supervisor.manifest))


class Everywhere(WithClient):
    def test_results_verify_against_the_manifest(self):
        limits = {"memory_max_bytes": 100_000_000, "pids_max": 9, "cpu_time_ms": 200_000}
        result = self.sandbox.run(["cat"], stdin=b"\xff", limits=limits, state=True, timeout=240)
        self.assertEqual((result.exit_code, result.stdout_data), (0, b"\xff"))
        with self.sandbox.stream(["echo", "é"], profile="small", timeout=240) as operation:
            self.assertEqual(b"".join(chunk.data for chunk in operation).decode(), "é\n")
        result = self.sandbox.run(["echo", "kept"], stdout_to="out", timeout=240)
        self.assertEqual(self.sandbox.files.read(result.artifacts[0]), b"kept\n")
        write = {"op": "artifact_write", "args": {"path": "a", "content": "b"}}
        dispatch = self.sandbox.prepare(["true"], timeout=240) | write | {"allowedExecutables": []}
        self.assertEqual(self.sandbox.dispatch(dispatch).payload["bytes"], 1)


@host_only
class Blocking(WithClient):
    def test_each_status_has_its_own_error(self):
        run = self.sandbox.run
        self.assertEqual(str(run(["false"])), "exit code 1")
        self.assertRaisesRegex(sdk.OperationDenied, "does not approve", run, ["/usr/sbin/nologin"])
        self.assertRaisesRegex(
            sdk.ProgramNotFound, "profiles default` lists", run, ["no-such-program"]
        )
        self.assertRaises(sdk.OperationTimedOut, run, ["sleep", "600"], timeout=0.05)
        with self.assertRaises(sdk.OperationFailed) as caught:
            run(["yes"], stdio_max_bytes=100, on_output_cap="kill")
        self.assertEqual(caught.exception.result.reason, "output_cap_exceeded")
        self.assertEqual(self.sandbox.cancel("early"), "unknown")
        self.assertRaises(sdk.OperationCancelled, run, ["true"], id="early")
        self.assertEqual(run(["true"], profile="nope", check=False).reason, "unknown_profile")
        with self.assertRaises(sdk.RequestRefused) as caught:
            run(["true"], limits={"pidsMax": 1})
        self.assertEqual(caught.exception.field, "args.limits.pidsMax")
        self.assertRaisesRegex(sdk.RequestRefused, "seconds above 0", run, ["true"], timeout=0)
        self.assertRaisesRegex(TypeError, "no option user", run, ["true"], user=0)
        self.assertRaisesRegex(TypeError, "no shell", run, "ls -l")
        self.assertRaisesRegex(TypeError, "argv is empty", run, [])

    def test_python_code_runs_as_a_script(self):
        python = self.sandbox.python
        self.assertEqual(
            str(python("\ufeffprint(__file__)")), "exit code 0\nstdout:\n  /tmp/main.py"
        )
        self.assertRegex(
            str(python("import nomod")), "(?s)import nomod\n.*No module named 'nomod'$"
        )
        self.assertEqual(python(SPAWNING, profile="python").stdout, "[2, 4]\n")
        self.assertEqual(python(f"print(len('{'😀' * 260_000}'))").stdout, "260000\n")
        self.assertEqual(python("").exit_code, 0)

    def test_limits_take_either_spelling(self):
        def sent(**limits):
            return self.sandbox.prepare(["true"], limits=limits)["args"]["limits"]

        wire = {"cpuTimeMs": 1, "memoryMaxBytes": 2, "pidsMax": 3, "stackBytes": 4}
        self.assertEqual(sent(cpu_time_ms=1, memory_max_bytes=2, pids_max=3, stack_bytes=4), wire)
        self.assertEqual(sent(**wire), wire)
        self.assertRaisesRegex(TypeError, "no option pids; .*pids_max", sent, pids=3)
        self.assertRaisesRegex(TypeError, "same limit", sent, pids_max=3, pidsMax=4)

    def test_a_path_serves_for_keys_and_in_argv(self):
        keys = self.folder() / "evidence.pub"
        self.assertRaisesRegex(
            sdk.SetupError, "cannot read.*evidence.pub", sdk.Client, trusted_keys=keys
        )
        keys.write_text(self.sandbox.keys()["keys"][0]["publicKey"])
        with sdk.Client(**self.options, trusted_keys=keys) as sandbox:
            result = sandbox.run([Path("/usr/bin/echo"), Path("a/b")], allow=[Path("/usr/bin/ls")])
        self.assertEqual(result.stdout, "a/b\n")

    def test_hints(self):
        code = "import subprocess; subprocess.run(['ls'])"
        self.assertIn("guess: /usr/bin/ls is not on", str(self.sandbox.python(code)))
        self.assertEqual(str(self.sandbox.python(code, allow=["ls"])), "exit code 0")
        cut = self.sandbox.run(["seq", "999"], stdio_max_bytes=100, on_output_cap="truncate")
        self.assertIn("hint: output was cut", str(cut))

    def test_leaving_a_stream_cancels(self):
        with self.sandbox.stream(WAIT, allow_all=True, timeout=600) as operation:
            self.assertEqual(next(iter(operation)).text, "ready\n")
            self.assertEqual(self.sandbox.progress(operation.id).state, "running")
        self.wait_until_cancelled(self.sandbox, operation.id)

    def wait_until_cancelled(self, sandbox, name):
        result = wait_for(lambda: sandbox.progress(name).result, "the result")
        self.assertEqual(result.status, "cancelled")

    def test_a_repeat_runs_nothing_again(self):
        dispatch = self.sandbox.prepare(["date", "+%N"])
        first = self.sandbox.dispatch(dispatch)
        with self.sandbox.stream(dispatch) as operation:
            self.assertEqual([chunk.text for chunk in operation], [first.stdout])

    def test_a_repeat_delivers_streamed_output_again(self):
        dispatch = self.sandbox.prepare(["date", "+%N"])
        with self.sandbox.stream(dispatch) as operation:
            first = "".join(chunk.text for chunk in operation)
        self.assertRegex(first, r"^\d{9}\n$")
        self.assertEqual(self.sandbox.dispatch(dispatch).stdout, first)

    def test_a_download_makes_its_folders_and_its_errors_name_the_target(self):
        files, here = self.sandbox.files, self.folder()
        files.write("f", "kept")
        for target, saved in (("nodir/x/y", "nodir/x/y"), ("folder/", "folder/f")):
            files.download("f", f"{here}/{target}")
            self.assertEqual((here / saved).read_text(), "kept")
        # Root may write anywhere, so the refusal is staged.
        with mock.patch.object(Path, "touch", side_effect=PermissionError(13, "denied", ".part")):
            self.assertRaisesRegex(PermissionError, "/y'$", files.download, "f", here / "y")

    def test_files(self):
        for files in (self.sandbox.files, self.sandbox.state):
            stored = files.write("a b/é?#%.sh", "echo", executable=True)
            self.assertEqual(files.list(), [stored])
            target = self.folder()
            files.download(stored, target)
            self.assertTrue(os.access(target / "é?#%.sh", os.X_OK))
            files.upload(io.BytesIO(b"other"), stored.path)
            self.assertRaises(sdk.ProtocolError, files.download, stored, target)
            self.assertEqual([file.read_text() for file in target.iterdir()], ["echo"])
            files.delete(stored)
            self.assertRaisesRegex(sdk.RequestRefused, "not_found", files.read, stored.path)
            self.assertRaisesRegex(sdk.RequestRefused, "path", files.read, "../other")
        self.sandbox.files.write("kept", b"")
        self.assertEqual(self.sandbox.for_run().files.list(), [])
        self.sandbox.delete_run()
        self.assertEqual(self.sandbox.files.list(), [])

    def test_a_large_file_is_never_held_whole(self):
        large = self.folder() / "large"
        large.write_bytes(os.urandom(MIB) * 48)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        self.sandbox.files.download(self.sandbox.files.upload(large), large.with_name("back"))
        self.assertLess(tracemalloc.get_traced_memory()[1], 8 * MIB)
        command("cmp", large, large.with_name("back"))
        self.sandbox.delete_run()

    def test_a_full_store_is_a_refusal(self):
        supervisor = self.start_supervisor(config={"store": {"runMaxBytes": MIB}})
        with sdk.Client(socket=supervisor.socket) as sandbox:
            write = sandbox.files.write
            self.assertRaisesRegex(sdk.RequestRefused, "store_full", write, "a", bytes(32 * MIB))
            self.assertEqual(write("a", "b").bytes, 1)

    def test_threads_share_a_client(self):
        numbers, sandbox = [str(number) for number in range(24)], self.sandbox
        with ThreadPoolExecutor(8) as pool:
            said = pool.map(lambda text: sandbox.run(["printf", text]).stdout, numbers)
        self.assertEqual(list(said), numbers)

    def test_it_follows_a_restarted_daemon_to_its_new_key(self):
        supervisor = self.start_supervisor()
        with sdk.Client(socket=supervisor.socket, development=True) as sandbox:
            before = sandbox.run(["true"]).raw["signature"]["keyId"]
            supervisor.stop()
            with self.assertRaises(sdk.TransportError) as caught:
                sandbox.health()
            self.assertFalse(caught.exception.may_have_been_sent)
            for file in supervisor.root.glob("development.*"):
                file.unlink()
            supervisor.start()
            self.assertNotEqual(sandbox.run(["true"]).raw["signature"]["keyId"], before)

    def test_asyncio(self):
        async def main():
            async with sdk.AsyncClient(**self.options) as sandbox:
                script = await sandbox.python("print(__file__)")
                self.assertEqual(script.stdout, "/tmp/main.py\n")
                await sandbox.files.write("big", bytes(8 * MIB))
                count = ["wc", "-c", "../input/big"]
                results = await asyncio.gather(
                    *(sandbox.run(count, inputs=["big"]) for _ in range(8))
                )
                self.assertEqual({result.stdout for result in results}, {"8388608 ../input/big\n"})
                self.assertEqual(len(await sandbox.files.read("big")), 8 * MIB)
                async with sandbox.stream(WAIT, allow=["sleep"], timeout=600) as operation:
                    with self.assertRaises(sdk.OperationCancelled):
                        async for _ in operation:
                            await operation.cancel()
                task = asyncio.create_task(
                    sandbox.run(["tail", "-f", "/dev/null"], id="left", timeout=600)
                )
                await asyncio.to_thread(self.supervisor.wait_for_program, "tail")
                task.cancel()
                await asyncio.wait([task])
                return sandbox.run_id

        self.wait_until_cancelled(self.sandbox.for_run(asyncio.run(main())), "left")

    def test_a_private_daemon_cleans_up_after_a_sigkill_of_its_client(self):
        code = "import sandbox_supervisor as sdk, time; client = sdk.Client(development=True)\n"
        code += "client.files.write('f', b'x'); print('ready', flush=True); time.sleep(600)"
        assert_a_killed_client_leaves_nothing(self, [sys.executable, "-c", code])

    @needs("python3:matplotlib")
    def test_the_first_snippet_fetches_its_plot_from_a_private_daemon(self):
        here, temporary = self.folder(), self.folder()
        snippet = first_snippet("docs/clients.md", "python")
        self.assertEqual(snippet, first_snippet("clients/python/README.md", "python"))
        env = {"TMPDIR": str(temporary), "HUMANWORK_SANDBOX_SUPERVISOR_SOCK": str(here / "none")}
        command(sys.executable, "-W", "error", "-c", snippet, cwd=here, env=CLIENT_ENV | env)
        self.assertEqual((here / "plot.png").read_bytes()[:4], b"\x89PNG")
        self.assertEqual(list(temporary.iterdir()), [])
