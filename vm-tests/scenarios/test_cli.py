"""`run`, `--run-json`, `cancel`, `artifact`, `profiles`, `verify` and the manuals, as typed."""

import hashlib
import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

from harness import (
    MIB,
    ORG,
    Scenario,
    bash,
    cli,
    command,
    fresh,
    guest_only,
    host_only,
    machine,
    needs,
    python,
    wait_for,
)
from harness.clients import assert_a_killed_client_leaves_nothing

MODE = [] if machine.production() else ["--development"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
WAIT = "import time; print('ready'); time.sleep(600)"


class Typed(Scenario):
    def typed(self, name, *args, **options):
        return self.supervisor.cli(*name.split(), *MODE, *args, **options)

    def sandboxed(self, *args, **options):
        return self.typed("run", "--timeout", "4m", *args, **options)

    def started(self, *args, service=None, **options):
        argv = [machine.binary(), "run", *MODE, *(service or ["--socket", self.supervisor.socket])]
        options = {"stdin": subprocess.DEVNULL, **PIPES, **options}
        process = subprocess.Popen([*argv, "--timeout", "10m", *args], **options)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def assert_ended(self, done, code, stdout=None, says=None):
        self.assertEqual(done.returncode, code, done.stderr)
        if stdout is not None:
            self.assertEqual(done.stdout, stdout)
        if says is not None:
            self.assertIn(says, done.stderr)


class Run(Typed):
    def test_it_acts_like_the_program(self):
        done = self.sandboxed(
            "--", "bash", "-c", 'read -r a; echo "<$a>"; echo no >&2; exit 3', stdin="é\n"
        )
        self.assertEqual((done.returncode, done.stdout, done.stderr), (3, "<é>\n", "no\n"))

    def test_a_refused_child_is_explained_as_a_guess(self):
        script = ["--", "bash", "-c", "ls /workspace"]
        self.assert_ended(self.sandboxed(*script), 126, says="add it to --allow")
        self.assert_ended(self.sandboxed("--allow", "ls", *script), 0)
        self.assert_ended(self.sandboxed("--allow-all", *script), 0)

    def test_ctrl_c_cancels(self):
        run = fresh("run")
        process = self.started("--run", run, "--id", "op_1", "--", "python3", "-c", WAIT)
        self.assertEqual(process.stdout.readline(), b"ready\n")
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(), 130)
        seen = self.supervisor.get(f"/v1/sandbox/runs/local/{run}/ops/op_1").json
        self.assertEqual(seen["result"]["status"], "cancelled")

    @guest_only
    def test_the_memory_limit_says_what_to_change(self):
        done = self.sandboxed("--memory", "32M", "--", "python3", "-c", "b'x' * (256 << 20)")
        self.assert_ended(done, 137, says="memoryMaxBytes")


@host_only
class RunOnTheHost(Typed):
    def test_its_own_exit_codes(self):
        for args, code, says in (
            (["--timeout", "100ms", "--", "sleep", "600"], 124, "raise --timeout"),
            (["--timeout", "soon", "--", "true"], 125, "invalid value"),
            (["--cwd", "state", "--", "true"], 125, "ask for `state`"),
            (["--pids", "1", "--", "true"], 125, "pidsMax: must be at least 3"),
            (["--input", "/no/such", "--", "true"], 125, "cannot read /no/such"),
            (["--", "/usr/sbin/nologin"], 126, "does not approve /usr/sbin/nologin"),
            (["--profile", "nope", "--", "true"], 126, "unknown_profile"),
            (["--", "no-such-program"], 127, "no-such-program is no program"),
            (["--", "/usr/bin/no-such-program"], 127, "executable_not_found"),
            (["--", "/bin/bash", "-c", "kill -SEGV $$"], 139, ""),
            (["--", "bash", "-c", "exit 137"], 137, ""),
        ):
            with self.subTest(args):
                self.assert_ended(self.typed("run", *args), code, "", says)

    @needs("/usr/sbin/nologin")
    def test_allowing_all_is_one_argument_and_finds_any_name_on_the_path(self):
        result = json.loads(self.sandboxed("--json", "--allow-all", "--", "nologin").stdout)
        self.assert_ok(result, exitCode=1)
        self.assertEqual(result["extensions"]["allowAll"], "any_program")
        self.assert_ended(self.sandboxed("--", "nologin"), 127)

    def test_development_results_need_the_flag(self):
        done = self.supervisor.cli("run", "--json", "--", "true")
        self.assert_ended(done, 125, "", "only the development option accepts")

    def test_a_limit_that_was_not_enforced_is_said(self):
        done = self.sandboxed("--json", "--memory", "64M", "--", "true")
        unenforced = "cgroup" in json.loads(done.stdout)["unenforced"]
        self.assertEqual("--memory was not enforced" in done.stderr, unenforced)

    def test_without_a_daemon_it_says_what_to_do(self):
        done = cli("run", "--socket", self.folder() / "none", "--", "true")
        self.assert_ended(done, 125, says="--development")

    def test_large_binary_input_passes_through_and_is_not_kept(self):
        data, run = os.urandom(9 * MIB), fresh("run")
        process = self.started("--run", run, "--", "cat", stdin=subprocess.PIPE)
        stdout, stderr = process.communicate(data)
        self.assertEqual((process.returncode, stderr), (0, b""))
        self.assertEqual(hashlib.sha256(stdout).digest(), hashlib.sha256(data).digest())
        self.assertEqual(self.supervisor.artifacts(run, "local"), [])

    def test_a_terminal_a_closed_or_an_unread_stdin_is_empty(self):
        leader, follower = pty.openpty()
        self.addCleanup(os.close, leader)
        self.addCleanup(os.close, follower)
        for flags, options in (
            ([], {"stdin": follower}),
            ([], {"preexec_fn": lambda: os.close(0)}),
            (["--no-stdin"], {"stdin": subprocess.PIPE}),
        ):
            process = self.started(*flags, "--", "wc", "-c", **options)
            self.assertEqual((process.stdout.read(), process.wait()), (b"0\n", 0))

    def test_a_closed_pipe_ends_it_quietly(self):
        process = self.started("--", "bash", "-c", "while :; do echo y; done")
        self.assertEqual(process.stdout.readline(), b"y\n")
        process.stdout.close()
        self.assertEqual((process.wait(), process.stderr.read()), (141, b""))

    def test_a_signal_cancels_although_nobody_reads(self):
        process = self.started("--", "python3", "-c", f"print(' ' * {MIB}); {WAIT}")
        program = self.supervisor.wait_for_program("python3")
        process.terminate()
        wait_for(lambda: not os.path.exists(f"/proc/{program.pid}"), "the program to end")
        process.communicate()
        self.assertEqual(process.returncode, 143)

    def test_inputs_and_outputs(self):
        here = self.folder()
        (here / "data/deep").mkdir(parents=True)
        (here / "data/deep/é 50%?.txt").write_text("a")
        (here / "one.txt").write_text("b")
        script = "mkdir new; cat ../input/data/*/* ../input/one.txt >new/both; chmod +x new/both"
        inputs = ["--input", "data", "--input", "one.txt", "--output", "out"]
        done = self.sandboxed("--allow-all", *inputs, "--", "bash", "-ec", script, cwd=here)
        self.assert_ended(done, 0)
        self.assertEqual((here / "out/new/both").read_text(), "ab")
        self.assertTrue(os.access(here / "out/new/both", os.X_OK))

    def test_state_lasts_between_commands(self):
        place = ["--run", fresh("run"), "--state"]
        self.assert_ended(self.typed("artifact put", *place, "-", "n", stdin="1"), 0)
        done = self.sandboxed(*place, "--cwd", "state", "--", "bash", "-c", "echo 2 >>n")
        self.assert_ended(done, 0)
        self.assert_ended(self.typed("artifact get", *place, "n"), 0, "12\n")

    def test_json_prints_a_result_that_verifies(self):
        limits = ["--stack", "1M", "--cpu-time", "1m"]
        done = self.sandboxed("--json", *limits, "--", "echo", "hi")
        self.assert_ok(json.loads(done.stdout), stdout="hi\n")
        self.assert_result(json.loads(done.stdout)["limits"], stackBytes=MIB, cpuTimeMs=60_000)
        key = self.supervisor.root / "development.pub"
        self.assert_ended(cli("verify", *MODE, "--public-key", key, "-", stdin=done.stdout), 0)

    def test_cancel_from_another_command(self):
        name = fresh("op")
        process = self.started("--id", name, "--", "python3", "-c", WAIT)
        self.assertEqual(process.stdout.readline(), b"ready\n")
        self.assert_ended(self.typed("cancel", name), 0, "cancelled\n")
        self.assertEqual(process.wait(), 137)
        self.assert_ended(self.typed("cancel", fresh("op")), 1, "unknown\n")

    @needs("git")
    def test_git_reads_a_repository_among_the_inputs(self):
        repository = self.folder() / "repo"
        command("git", "init", "-q", repository)
        author = ["-c", "user.name=a", "-c", "user.email=a@a.invalid"]
        command("git", *author, "commit", "-qm", "first", "--allow-empty", cwd=repository)
        command("git", "gc", "-q", cwd=repository)
        script = "git clone -q ../input/repo /tmp/copy; git -C /tmp/copy log --format=%s"
        options = ["--profile", "build", "--allow-all", "--input", repository]
        done = self.sandboxed(*options, "--", "bash", "-ec", script)
        self.assert_ended(done, 0, "first\n")

    def test_a_private_daemon_reads_the_configuration_and_loses_no_output(self):
        here = self.folder()
        (here / "out/f").mkdir(parents=True)
        (here / "own.toml").write_text(f'manifest = "{self.supervisor.manifest_file}"')
        private = ["run", "--development", "--socket", here / "none", "--config", "own.toml"]
        job = ["--profile", "small", "--output", "out", "--", "bash", "-c", "echo a>f; echo b>z"]
        done = cli(*private, *job, cwd=here, env={"TMPDIR": str(here)})
        self.assert_ended(done, 125, "", "all outputs are in")
        self.assertEqual((here / "out/z").read_text(), "b\n")
        self.assertEqual([file.read_text() for file in here.glob("sandbox-outputs-*/f")], ["a\n"])

    def test_a_private_daemon_cleans_up_after_a_sigkill_of_the_command(self):
        argv = [machine.binary(), "run", "--development", "--", "python3", "-c", WAIT]
        assert_a_killed_client_leaves_nothing(self, argv)

    def test_a_private_daemon_leaves_nothing_and_keeps_a_named_run(self):
        temporary, lasting = self.folder(), self.folder() / "root"
        env = {"TMPDIR": str(temporary), "HUMANWORK_SANDBOX_ROOT": str(lasting)}
        private = ["run", "--development", "--socket", temporary / "none"]
        self.assert_ended(cli(*private, "--", "echo", "hi", env=env), 0, "hi\n")
        self.assertFalse(lasting.exists())
        count = ["--state", "--", "bash", "-c", "echo x >>~/n; echo $(<~/n)"]
        self.assert_ended(cli(*private, *count, env=env), 0, "x\n")
        self.assert_ended(cli(*private, *count, env=env), 0, "x x\n")
        self.assertEqual(list(temporary.iterdir()), [])


class Evidence(Typed):
    def test_run_json_and_verify(self):
        here, dispatch = self.folder(), bash("echo hi; exit 3")
        (here / "dispatch").write_text("\ufeff" + json.dumps(dispatch, indent=1), newline="\r\n")
        done = self.typed("--run-json", stdin=(here / "dispatch").read_text())
        self.assert_ended(done, 0)
        self.assert_ok(json.loads(done.stdout), exitCode=3, stdout="hi\n")
        key = self.supervisor.root / ("evidence.pub" if machine.production() else "development.pub")
        checks = ["--public-key", key, "--dispatch", here / "dispatch"]
        checks += ["--manifest", self.supervisor.manifest_file]

        def verified(result, *more):
            return cli("verify", *MODE, *checks, *more, "-", stdin=result)

        self.assert_ended(verified(done.stdout), 0)
        self.assert_ended(verified(done.stdout.replace("hi", "ho")), 1, says="not verified")
        pin = "bwrapHash=sha256:" + "0" * 64
        self.assert_ended(verified(done.stdout, "--pin", pin), 1, says="(pin): bwrapHash")
        dispatch["id"] = fresh("op")
        (here / "dispatch").write_text(json.dumps(dispatch))
        self.assert_ended(verified(done.stdout), 1, says="(dispatch): id")
        stream = "".join(json.dumps(line) + "\n" for line in self.supervisor.stream(dispatch))
        self.assert_ended(verified(stream), 0)
        self.assert_ended(verified(stream.replace('"hi', '"ho')), 1, says="(content): stdout")

    @host_only
    def test_run_json_names_a_mistake(self):
        done = self.typed("--run-json", stdin=json.dumps(python("", env={})))
        self.assert_ended(done, 125)
        self.assertEqual(json.loads(done.stdout)["error"]["field"], "args.env")


@host_only
class Commands(Typed):
    def test_artifacts(self):
        here, run = self.folder(), fresh("run")

        def artifact(action, *args):
            return self.typed(f"artifact {action}", "--run", run, *args, cwd=here)

        (here / "in/sub").mkdir(parents=True)
        (here / "in/sub/tool").write_text("#!")
        (here / "in/sub/tool").chmod(0o755)
        (here / "in/empty #1").touch()
        table = "           0 - in/empty #1\n           2 x in/sub/tool\n"
        self.assert_ended(artifact("put", "in"), 0, table)
        self.assert_ended(artifact("ls"), 0, table)
        self.assertEqual(json.loads(artifact("ls", "--json").stdout)["artifacts"][1]["bytes"], 2)
        self.assert_ended(artifact("get", "in/sub/tool"), 0, "#!")
        self.assert_ended(artifact("get", "in", "back"), 0)
        command("diff", "-r", here / "in", here / "back")
        self.assert_ended(artifact("get", "in/sub/tool", "."), 0)
        self.assertTrue(os.access(here / "tool", os.X_OK))
        self.assert_ended(artifact("get", "absent", "tool"), 1, says="holds no absent")
        self.assertEqual((here / "tool").read_text(), "#!")
        done = self.sandboxed(
            "--run", run, "--artifact", "in/sub", "--", "cat", "../input/in/sub/tool"
        )
        self.assert_ended(done, 0, "#!")
        self.assert_ended(artifact("rm", "in/sub/tool"), 0)
        self.assert_ended(artifact("rm", "in/sub/tool"), 1, says="not_found")
        self.assert_ended(artifact("rm", "--all"), 0)
        self.assert_ended(artifact("ls"), 0, "")

    def test_a_folder_of_artifacts_as_a_shell_completes_it(self):
        place = ["--org", ORG, "--run", run := fresh("run")]
        for path in ("odd/a", "odd/b", "other"):
            self.supervisor.upload(run, path, b"")
        self.assert_ended(self.typed("artifact get", *place, "./odd/"), 1, "", "is a folder")
        self.typed("artifact put", *place, __file__, "odd/").check_returncode()
        for folder in ("odd", "odd/"):
            self.assert_ended(self.typed("artifact rm", *place, folder), 1, "", "-r removes")
        stored = [file["path"] for file in self.supervisor.artifacts(run)]
        self.assertEqual(stored, ["odd/a", "odd/b", "odd/test_cli.py", "other"])
        done = self.typed("artifact rm", *place, "-r", "no", "odd/")
        self.assert_ended(done, 1, "", "remove no")
        self.assertEqual([file["path"] for file in self.supervisor.artifacts(run)], ["other"])

    def test_a_long_transfer_shows_progress_on_a_terminal(self):
        leader, follower = pty.openpty()
        self.addCleanup(os.close, leader)
        argv = [machine.binary(), "artifact", "put", "--socket", self.supervisor.socket]
        argv += ["--run", fresh("run"), "-", "slow"]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": follower}
        with subprocess.Popen(argv, **options) as process:
            os.close(follower)
            process.stdin.write(bytes(MIB))
            process.stdin.flush()
            shown = b""
            with suppress(OSError):  # the terminal closes if the command fails
                while b"sent 1.00 MiB" not in shown:
                    shown += os.read(leader, 4096)
            self.assertIn(b"sent 1.00 MiB", shown)
            self.assertEqual(process.communicate()[0].split(), [b"1048576", b"-", b"slow"])

    def test_profiles(self):
        listed = self.typed("profiles").stdout
        for name in self.supervisor.manifest["profiles"]:
            self.assertRegex(listed, f"(?m)^{name}: ")
        self.assertIn("0.5 CPU, 512 MiB of memory, 64 tasks", listed)
        self.assertIn("/usr/bin/python3\n", self.typed("profiles", "default").stdout)
        self.assertEqual(
            list(json.loads(self.typed("profiles", "--json", "small").stdout)), ["small"]
        )
        self.assert_ended(self.typed("profiles", "nope"), 1, says="default")

    def test_help_groups_the_commands(self):
        self.assertRegex(cli("--help").stdout, r"(?s)Run code:\n  run .*Operate a host:\n  serve ")

    @needs("bash")
    def test_completions_and_manuals(self):
        script = cli("completions", "bash").stdout
        ask = "COMP_WORDS=(sandbox-supervisor run --allow-) COMP_CWORD=2; "
        ask += "$(complete -p sandbox-supervisor | grep -o '_sandbox[a-z_-]*') "
        ask += 'sandbox-supervisor --allow- run; echo "${COMPREPLY[@]}"'
        self.assertEqual(command("bash", stdin=f"{script}\n{ask}").stdout, "--allow-all\n")
        for shell in ("fish", "zsh"):
            self.assertIn("allow-all", cli("completions", shell).stdout)
        pages = self.folder() / "man1"
        self.assert_ended(cli("man", pages), 0)
        self.assertIn(r"\-\-allow\-all", (pages / "sandbox-supervisor-run.1").read_text())
        self.assertTrue((pages / "sandbox-supervisor-artifact-put.1").exists())
