"""The command line loses nothing: not output, not a partial file, not what a folder is like."""

import json
import os
import stat
import subprocess
from datetime import datetime
from pathlib import Path

from harness import MIB, ORG, exec_argv, fresh, host_only, needs, wait_for
from harness.site import open_site
from test_cli import Typed

LINES = 1_000_000
COUNTED = "".join(f"{n}\n" for n in range(1, LINES + 1)).encode()


def tree(top: Path):
    """Each entry's mode, time, and content or target."""
    seen = {}
    for path in top.rglob("*"):
        found = path.lstat()
        body = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        seen[path.relative_to(top)] = (stat.filemode(found.st_mode), found.st_mtime_ns, body)
    return seen


def make_folder(top: Path):
    (top / "deep/empty").mkdir(parents=True)
    for name, mode in ((b"caf\xe9", 0o644), (b"two\nlines +%", 0o664), (b"deep/tool", 0o755)):
        (file := top / os.fsdecode(name)).write_bytes(name)
        file.chmod(mode)
    (top / "deep/up").symlink_to(os.fsdecode(b"../caf\xe9"))
    (top / "dangling").symlink_to("absent")
    for index, path in enumerate(top.rglob("*")):
        os.utime(path, ns=(0, 10**18 + index * 1_000_000_007), follow_symlinks=False)


@host_only
class Folders(Typed):
    def test_a_folder_is_stored_and_fetched_as_it_is(self):
        here = self.folder()
        make_folder(here / "in")
        (here / "in/deep").chmod(0o550)
        for store in ([], ["--state"]):
            with self.subTest(store):
                place, back = ["--run", fresh("run"), *store], self.folder()
                self.assert_ended(self.typed("artifact put", *place, here / "in"), 0)
                for _ in range(2):
                    self.assert_ended(self.typed("artifact get", *place, "in", back), 0)
                    self.assertEqual(tree(back), tree(here))
                listed = self.typed("artifact ls", *place).stdout
                self.assertIn("l in/dangling -> absent\n", listed)
                self.assertIn("d in/deep/empty\n", listed)
                one = self.typed("artifact get", *place, os.fsdecode(b"in/caf\xe9"), here / "one")
                self.assert_ended(one, 0)
                self.assertEqual((here / "one").read_bytes(), b"caf\xe9")
                (here / "one").unlink()
                self.assert_ended(self.typed("artifact rm", *place, "-r", "in"), 0)
                self.assert_ended(self.typed("artifact ls", *place), 0, "")

    def test_a_folder_passes_through_a_program_as_it_is(self):
        here = self.folder()
        make_folder(here / "in")
        options = ["--input", "in", "--output", "out"]
        done = self.sandboxed(*options, "--", "cp", "-a", "../input/in", ".", cwd=here)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertEqual(tree(here / "out/in"), tree(here / "in"))

    @needs("make")
    def test_make_sees_that_a_target_is_stale(self):
        here = self.folder() / "project"
        here.mkdir()
        (here / "Makefile").write_text("target: source\n\t@echo rebuilt\n")
        for name, time in (("source", 2000), ("target", 1000)):
            (here / name).touch()
            os.utime(here / name, (time, time))
        options = ["--allow-all", "--input", here, "--cwd", "input/project"]
        self.assert_ended(self.sandboxed(*options, "--", "make"), 0, "rebuilt\n")

    def test_no_link_leads_in_or_out(self):
        here = self.folder()
        for name in ("in", "out", "elsewhere"):
            (here / name).mkdir()
        (here / "elsewhere/private").write_text("private")
        (here / "in/link").symlink_to(here / "elsewhere/private")
        (here / "out/d").symlink_to(here / "elsewhere")
        (here / "out/f").symlink_to(here / "elsewhere/private")
        os.mkfifo(here / "in/fifo")
        before = tree(here / "elsewhere")
        script = "cat ../input/in/link; mkdir d; echo x >d/private; echo y >f; ln -s .. up; "
        script += "ln -s /etc absolute; ln -s ../f d/inside; ln -s inside/../.. d/around"
        options = ["--allow-all", "--input", "in", "--output", "out"]
        done = self.sandboxed(*options, "--", "bash", "-c", script, cwd=here)
        self.assert_ended(done, 0, "", "link: No such file")
        for name in ("in/fifo", "up", "absolute", "d/around"):
            self.assertIn(f": {name} is left out", done.stderr)
        self.assertEqual(tree(here / "elsewhere"), before)
        self.assertEqual(set(map(str, tree(here / "out"))), {"d", "d/inside", "d/private", "f"})
        self.assertEqual((here / "out/d/inside").read_text(), "y\n")

    def test_a_link_never_becomes_the_target(self):
        here, place = self.folder(), ["--run", fresh("run")]
        self.assert_ended(self.sandboxed(*place, "--", "ln", "-s", ".ssh", "link"), 0)
        done = self.typed("artifact get", *place, "link", here / "out")
        self.assert_ended(done, 0, "", "link is left out")
        self.assert_ended(self.typed("artifact get", *place, "link", here), 0)
        self.assertEqual(os.listdir(here), ["link"])

    def test_a_killed_command_leaves_no_input_listed(self):
        run = fresh("run")
        options = ["--run", run, "--id", op := fresh("op"), "--input", __file__]
        process = self.started(*options, "--", "sleep", "600")
        self.addCleanup(self.typed, "cancel", op)
        self.supervisor.wait_for_program("sleep")
        process.kill()
        self.assert_ended(self.typed("artifact ls", "--run", run), 0, "")


@host_only
class Outputs(Typed):
    def test_a_cancelled_program_leaves_its_files_and_replaces_none(self):
        out = self.folder()
        (out / "model").write_text("good")
        script = "echo half >model; mkdir d; echo x >d/ckpt; echo ready; sleep 600"
        options = ["--allow-all", "--id", op := fresh("op"), "--output", out]
        process = self.started(*options, "--", "bash", "-c", script)
        self.assertEqual(process.stdout.readline(), b"ready\n")
        process.terminate()
        said = process.communicate()[1].decode()
        files = {str(p.relative_to(out)): p.read_text() for p in out.rglob("*") if p.is_file()}
        self.assertEqual(
            files, {"model": "good", "d/ckpt": "x\n", f".partial/{op}/model": "half\n"}
        )
        self.assertIn(f"1 partial output(s) are saved under .partial/{op}", said)
        self.assertNotIn("are kept", said)

    def test_what_is_dropped_skipped_or_lowered_is_said(self):
        options = ["--allow-all", "--timeout", "100h"]
        script = "echo first >&2; mkfifo pipe; echo x >file"
        said = self.typed("run", *options, "--", "bash", "-c", script).stderr.splitlines()
        parts = ["--timeout is lowered to 10m", "first", '"pipe" was not stored', "1 file(s)"]
        self.assertEqual(len(said), len(parts), said)
        for part, line in zip(parts, said, strict=True):
            self.assertIn(part, line)

    def test_one_pipe_for_both_streams_keeps_the_order(self):
        script = "for i in {1..200}; do echo o$i; echo e$i >&2; done"
        process = self.started("--", "bash", "-c", script, stderr=subprocess.STDOUT)
        expected = "".join(f"o{n}\ne{n}\n" for n in range(1, 201))
        self.assertEqual(process.communicate()[0].decode(), expected)

    def test_a_file_on_standard_input_is_a_file_inside(self):
        code = "import mmap; print(mmap.mmap(0, 0, prot=mmap.PROT_READ)[:])"
        (file := self.folder() / "in").write_text("3 4")
        process = self.started("--", "python3", "-c", code, stdin=self.enterContext(file.open()))
        self.assertEqual(process.communicate(), (b"b'3 4'\n", b""))

    def test_only_a_run_that_was_asked_to_expires(self):
        def expiry(run):
            runs = self.supervisor.get("/v1/sandbox/runs").expect(200).json["runs"]
            found = next(each for each in runs if each["runId"] == run)
            if found["expiresAt"]:
                used, ends = (datetime.fromisoformat(found[k]) for k in ("lastUsedAt", "expiresAt"))
                return (ends - used).total_seconds()

        job, run = ["--json", "--", "bash", "-c", "echo >f"], fresh("run")
        self.assertEqual(expiry(json.loads(self.sandboxed(*job).stdout)["runId"]), 86400)
        for name, args, seconds in (
            ("run", job, None),
            ("run", ["--expire", "2h", *job], 7200),
            ("artifact put", ["--expire", "3h", __file__], 10800),
            ("artifact expire", ["30d"], 30 * 86400),
            ("artifact expire", ["never"], None),
        ):
            self.assert_ended(self.typed(name, "--run", run, *args), 0)
            self.assertEqual(expiry(run), seconds)


@host_only
class LongOutput(Typed):
    settings = {"profiles": {"default": {"limits": {"streamMaxBytes": 6 * MIB}}}}

    def test_a_reader_that_waits_for_the_end_gets_all_of_it(self):
        site, _, gateway = open_site(self, self.supervisor)
        remote = ["--url", gateway.url, "--token-file", site.file(site.token)]
        remote += ["--public-key", self.supervisor.root / "development.pub"]
        for service in (None, remote):
            run, out = fresh("run"), self.folder()
            options = ["--org", ORG, "--run", run, "--output", out, "--allow", "seq"]
            job = ["--", "bash", "-c", f"seq {LINES}; echo last >&2; echo >model"]
            process = self.started(*options, *job, service=service)
            wait_for((out / "model").exists, "the output to be saved")
            stdout, stderr = process.communicate()
            self.assertEqual((process.returncode, stderr), (0, b"last\n"))
            self.assertTrue(stdout == COUNTED)
            self.assertEqual([file["path"] for file in self.supervisor.artifacts(run)], ["model"])

    def test_a_pipe_that_does_not_block_loses_nothing(self):
        out = self.folder()
        options = {"preexec_fn": lambda: os.set_blocking(1, False)}
        job = ["--allow", "seq", "--", "bash", "-c", f"seq {LINES}; echo >done"]
        process = self.started("--output", out, *job, **options)
        wait_for((out / "done").exists, "the output to be saved")
        self.assertTrue(process.communicate() == (COUNTED, b""))

    def test_json_says_how_to_fetch_the_rest(self):
        done = self.sandboxed("--json", "--", "seq", str(LINES))
        self.assert_ended(done, 0, says="the result lacks the last")
        rest = self.typed(done.stderr.split("`")[1])
        self.assertTrue((json.loads(done.stdout)["stdout"] + rest.stdout).encode() == COUNTED)


@host_only
class Turns(Typed):
    settings = {"config": {"admission": {"maxConcurrent": 1, "maxQueued": 0}}}

    def test_it_waits_its_turn_until_a_bound_or_a_signal(self):
        blocker = exec_argv(["sleep", "600"])
        self.supervisor.submit(blocker)
        patient = self.started("--input", __file__, "--", "ls", "../input")
        interrupted = self.started("--", "true")
        for bound in ("0", "1s"):
            done = self.sandboxed("--max-wait", bound, "--", "true")
            self.assert_ended(done, 125, "", "at_capacity")
        interrupted.terminate()
        self.assertEqual((interrupted.wait(), interrupted.stderr.read()), (143, b""))
        self.supervisor.cancel(blocker)
        self.assertEqual(patient.communicate(), (f"{Path(__file__).name}\n".encode(), b""))
