"""The Python and TypeScript clients lose nothing by default, on a socket and through a gateway."""

import asyncio
import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from harness import MIB, ORG, Scenario, command, fresh, host_only, needs, wait_for
from harness.clients import TYPESCRIPT, TYPESCRIPT_BUILD
from harness.site import open_site

# isort: split
import sandbox_supervisor as sdk

LINES = "".join(f"{number}é\n" for number in range(100_000))
CHATTY = """
import sys
for stream in sys.stdout, sys.stderr:
    stream.write("".join(f"{number}é\\n" for number in range(100_000)))
open("model.bin", "w").write("done")
"""
CHECKPOINT = ["bash", "-c", "mkdir d; echo new >d/ckpt; echo new >kept; echo ready; sleep 600"]
WAIT = ["bash", "-c", "echo ready; sleep 600"]


def make_tree(root):
    for folder in ("empty", "src/deep", "fixed"):
        (root / folder).mkdir(parents=True)
    files = {"src/a b+%.c": 0o644, "run.sh": 0o755, "private": 0o600, "fixed/f": 0o444}
    for name, mode in (files | {"caf\udce9": 0o644, "two\nlines": 0o644}).items():
        (root / name).write_bytes(os.fsencode(name))
        (root / name).chmod(mode)
    for name, target in {"src/deep/up": "../../run.sh", "dir": "src", "lost": "\udce9"}.items():
        (root / name).symlink_to(target)
    (root / "fixed").chmod(0o555)
    for number, path in enumerate([*root.rglob("*"), root]):
        time = (1_500_000_000 + number) * 10**9 + 123_457_000
        os.utime(path, ns=(time, time), follow_symlinks=False)
    return root


def described(root):
    def describe(path):
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return path.lstat().st_mode, path.lstat().st_mtime_ns, content

    return {str(path.relative_to(root)): describe(path) for path in [root, *root.rglob("*")]}


class Cases:
    """`options` reach a service that runs one operation at a time, and has no queue."""

    @cached_property
    def sandbox(self):
        return self.enterContext(sdk.Client(**self.options))

    def test_output_is_whole_and_leaves_nothing_in_the_run(self):
        result = self.sandbox.python(CHATTY)
        self.assertTrue(result.stdout == result.stderr == LINES)
        self.assertEqual((result.exit_code, result.hints), (0, []))
        self.assertEqual([file.path for file in result.artifacts], ["model.bin"])
        with self.sandbox.stream(["python3", "-c", CHATTY]) as operation:
            text = "".join(chunk.text for chunk in operation if chunk.stream == "stdout")
        self.assertTrue(text == LINES)
        self.assertEqual(self.sandbox.files.list(), result.artifacts)
        self.assertIn("of stdout are missing", str(self.sandbox.progress(result.id).result))

    def test_large_input_and_output_outlast_a_repeat(self):
        data, run = os.urandom(9 * MIB), fresh("run")
        with sdk.Client(**self.options, run=run) as sandbox:
            dispatch = sandbox.prepare(["cat"], stdin=data)
            first, again = sandbox.dispatch(dispatch), sandbox.dispatch(dispatch)
            self.assertTrue(first.stdout_data == again.stdout_data == data)
            self.assertEqual(first.raw, again.raw)
            self.assertTrue(sandbox.progress(first.id).result.stdout_data == data)
        self.assertEqual(self.sandbox.for_run(run).files.list(), [])

    def test_large_code_and_text(self):
        code = f"import sys; print(__file__, len('{'é' * MIB}'), len(sys.stdin.read()))"
        result = self.sandbox.python(code, stdin="\x01" * 2 * MIB)
        self.assertEqual(result.stdout, f"/tmp/main.py {MIB} {2 * MIB}\n")

    def test_all_is_allowed_by_one_argument_and_streams_merge(self):
        argv = ["bash", "-c", "ls -d /; echo 2 >&2; echo 3"]
        dispatch = self.sandbox.prepare(argv, allow_all=True, merge_streams=True)
        self.assertEqual(dispatch["allowedExecutables"], ["/usr/bin/bash"])
        self.assertEqual(self.sandbox.dispatch(dispatch).stdout, "/\n2\n3\n")
        self.assertIn("not available", self.sandbox.run(["nologin"], allow_all=True).stdout)

    def test_losses_are_named_in_this_clients_words(self):
        said = str(self.sandbox.run(["true"], timeout=3600, outputs=["absent"]))
        self.assertIn("hint: timeout was lowered from 3600000 to 600000 ms", said)
        self.assertIn('hint: "absent" was not stored as an output (missing)', said)
        with self.assertRaises(sdk.OperationTimedOut) as caught:
            self.sandbox.run(["sleep", "600"], timeout=0.05)
        self.assertRegex(str(caught.exception), r"raise timeout\b")

    def test_partial_outputs_are_saved_and_replace_nothing(self):
        with self.sandbox.stream(CHECKPOINT, allow_all=True, timeout=600) as operation:
            next(iter(operation))
            operation.cancel()
            with self.assertRaises(sdk.OperationCancelled) as caught:
                operation.result()
        result, here = caught.exception.result, self.folder()
        self.assertEqual(len(result.partial), 2)
        self.assertIn('"d/ckpt", "kept"', str(caught.exception))
        (here / "kept").write_text("old\n")
        with self.assertWarnsRegex(sdk.SkippedWarning, "kept"):
            self.sandbox.download_outputs(result, here)
        saved = [(here / name).read_text() for name in ("d/ckpt", "kept", result.partial[1].path)]
        self.assertEqual(saved, ["new\n", "old\n", "new\n"])

    def test_a_folder_goes_in_and_comes_out_as_it_is(self):
        tree = make_tree(self.folder() / "tree")
        for files in (self.sandbox.files, self.sandbox.state):
            here, stored = self.folder(), files.upload(tree)
            for _ in range(2):
                self.assertEqual(files.download(stored, here), [])
                self.assertEqual(described(here / "tree"), described(tree))
        copy = ["cp", "-a", "../input/tree/src", "../input/tree/empty", "."]
        self.sandbox.download_outputs(self.sandbox.run(copy, inputs=["tree"]), here)
        for name in ("src", "empty"):
            self.assertEqual(described(here / name), described(tree / name))
        self.sandbox.files.delete("tree")
        self.assertRaisesRegex(sdk.RequestRefused, "not_found", self.sandbox.files.download, "tree")

    def test_no_link_leads_a_transfer_out_of_its_folder(self):
        tree, here, outside = self.folder(), self.folder(), self.folder()
        (outside / "f").write_text("mine")
        for folder, name in ((tree, "out"), (here, "d")):
            (folder / name).symlink_to(outside)
        (here / "f").symlink_to(outside / "f")
        (tree / "d").mkdir()
        (tree / "d/up").symlink_to("../..")
        os.mkfifo(tree / "fifo")
        for name in ("d/f", "f"):
            (tree / name).write_text("new")
        with warnings.catch_warnings(record=True, action="always") as warned:
            self.assertEqual(self.sandbox.files.upload(tree, ".").bytes, 6)
            skipped = self.sandbox.files.download(".", here)
        self.assertEqual([one.path for one in skipped], [f"{here}/d/up", f"{here}/out"])
        self.assertEqual([one.category for one in warned], [sdk.SkippedWarning] * 3)
        saved = [path.read_text() for path in (here / "d/f", here / "f", outside / "f")]
        self.assertEqual(saved, ["new", "new", "mine"])
        self.assertEqual(set(described(here)), {".", "d", "d/f", "f"})

    def test_a_file_keeps_its_mode_and_time_and_a_link_never_becomes_the_target(self):
        script = "touch -d @1000 tool; chmod 700 tool; ln -s .ssh link"
        self.sandbox.run(["bash", "-c", script], allow_all=True)
        here, files = self.folder(), self.sandbox.files
        files.download("tool", here)
        found = (here / "tool").stat()
        self.assertEqual((found.st_mode & 0o777, found.st_mtime), (0o700, 1000))
        with self.assertWarnsRegex(sdk.SkippedWarning, "may lead out"):
            files.download("link", here / "out")
        files.download("link", here)
        self.assertEqual(set(described(here)), {".", "link", "tool"})

    def test_only_a_run_named_at_random_expires(self):
        def expires(client):
            client.files.write("f", "x")
            listed = {run["runId"]: run for run in client.runs(ORG)["runs"]}
            return listed[client.run_id]["expiresAt"] is not None

        self.assertEqual(self.sandbox.prepare(["true"])["runExpireSeconds"], 86_400)
        self.assertTrue(expires(self.sandbox))
        self.assertFalse(expires(self.sandbox.for_run(fresh("run"))))
        self.sandbox.set_expiry(None)
        self.assertFalse(expires(self.sandbox))
        for options, expected in (({"expire": None}, False), ({"run": "r", "expire": 600}, True)):
            with sdk.Client(**self.options, **options) as sandbox:
                self.assertEqual(expires(sandbox), expected)

    def test_a_call_waits_its_turn_unless_it_is_bounded_or_cancelled(self):
        sandbox, service = self.sandbox, self.sandbox._run.service
        with ThreadPoolExecutor() as pool:
            with sandbox.stream(WAIT, allow=["sleep"], timeout=600) as holder:
                next(iter(holder))
                self.assertEqual(
                    [op["id"] for op in sandbox.operations()["operations"]], [holder.id]
                )
                patient = pool.submit(sandbox.run, ["wc", "-c"], stdin=bytes(MIB))
                dropped = pool.submit(sandbox.run, ["true"], id="dropped")
                for seconds in (0, 0.1):
                    with sdk.Client(**self.options, max_wait=seconds) as hasty:
                        self.assertRaisesRegex(sdk.RequestRefused, self.busy, hasty.run, ["true"])
                wait_for(lambda: len(service.cancels) == 2, "both to be sent")
                sandbox.cancel("dropped")
                self.assertRaises(sdk.OperationCancelled, dropped.result)
            self.assertEqual(patient.result().stdout, f"{MIB}\n")

    def test_asyncio(self):
        tree, here = make_tree(self.folder() / "tree"), self.folder()

        async def main():
            async with sdk.AsyncClient(**self.options) as sandbox:
                await sandbox.files.download(await sandbox.files.upload(tree), here)
                return await asyncio.gather(*(sandbox.run(["cat"], stdin=LINES) for _ in range(2)))

        self.assertTrue([result.stdout for result in asyncio.run(main())] == [LINES] * 2)
        self.assertEqual(described(here / "tree"), described(tree))

    @needs("node", TYPESCRIPT_BUILD)
    def test_typescript(self):
        here = self.folder()
        tree = make_tree(here / "tree")
        options = {key.replace("_k", "K"): value for key, value in self.options.items()}
        env = {"OPTIONS": json.dumps(options), "BUSY": self.busy}
        script = TYPESCRIPT / "test/defaults.js"
        done = command("node", "--test-reporter=tap", script, cwd=here, env=env)
        self.assertRegex(done.stdout, r"# pass [1-9]")
        for copy in ("files/tree", "state/tree"):
            self.assertEqual(described(here / copy), described(tree))
        self.assertEqual(described(here / "outputs/src"), described(tree / "src"))


PROFILES = {"default": {"limits": {"streamMaxBytes": 100_000}}}


@host_only
class OnTheSocket(Cases, Scenario):
    settings = {"config": {"admission": {"maxConcurrent": 1, "maxQueued": 0}}, "profiles": PROFILES}
    busy = "at_capacity"

    @property
    def options(self):
        return {"socket": str(self.supervisor.socket), "org": ORG, "development": True}

    def test_a_busy_host_behind_a_gateway_is_waited_for_too(self):
        site, _, gateway = open_site(self, self.supervisor)
        options = {"url": gateway.url, "token": site.token, "org": ORG, "verify": False}
        with sdk.Client(**options, run="busy") as sandbox, ThreadPoolExecutor() as pool:
            dispatch = sandbox.prepare(["wc", "-c"], stdin=bytes(MIB))
            with self.sandbox.stream(WAIT, allow=["sleep"], timeout=600) as holder:
                next(iter(holder))
                patient = pool.submit(sandbox.dispatch, dispatch)
                wait_for(lambda: len(gateway.trail(dispatch)) >= 2, "the first refusal")
            self.assertEqual(patient.result().stdout, f"{MIB}\n")


@host_only
class ThroughAGateway(Cases, Scenario):
    settings = {"profiles": PROFILES}
    busy = "org_limit"

    @cached_property
    def options(self):
        site, _, gateway = open_site(self, self.supervisor, {"orgDefaults": {"maxConcurrent": 1}})
        place = {"url": gateway.url, "token": site.token, "org": ORG, "development": True}
        return place | {"trusted_keys": (site.control / "trusted-keys.pem").read_text()}
