"""`shell`, `open`, `exec`, `forward` and `close`, and what `run` does with pipes and terminals."""

import fcntl
import hashlib
import json
import os
import pty
import select
import signal
import socket
import subprocess
import termios
from pathlib import Path

from harness import MIB, ORG, cli, fresh, host_only, machine, needs, wait_for
from harness.images import file, layer, put_image, symlink
from harness.site import open_site
from test_cli import MODE, PIPES, Typed

ECHO_SERVER = """import socket, socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self): self.wfile.write(self.rfile.read())
server = socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Echo)
print("ready", flush=True)
server.serve_forever()"""
SHOW_SIZES = """import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
while True:
    print("size", *os.get_terminal_size(), flush=True)
    signal.sigwait([signal.SIGWINCH])"""


class Terminal:
    """A command in the foreground of a terminal of 30 rows and 100 columns."""

    def __init__(self, scenario, name, *args):
        self.leader, self.follower = pty.openpty()
        scenario.addCleanup(os.close, self.leader)
        scenario.addCleanup(os.close, self.follower)
        termios.tcsetwinsize(self.leader, (30, 100))
        self.settings, self.unread = termios.tcgetattr(self.leader), b""
        self.process = scenario.launched(
            name,
            *args,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.follower),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def expect(self, text):
        while text not in self.unread:
            ready = select.select([self.leader], [], [], 240)[0]
            assert ready, f"no {text!r} in {self.unread!r}"
            self.unread += os.read(self.leader, 4096)
        self.unread = self.unread.partition(text)[2]

    def type(self, keys):
        wait_for(self.is_raw, "raw mode")
        os.write(self.leader, keys)

    def is_raw(self):
        return not termios.tcgetattr(self.leader)[3] & termios.ICANON

    def ending(self):
        """The exit code, and whether the terminal is as it was."""
        return self.process.wait(), termios.tcgetattr(self.leader) == self.settings


class Live(Typed):
    def launched(self, name, *args, **options):
        argv = [machine.binary(), name, *MODE, "--socket", self.supervisor.socket, *args]
        process = subprocess.Popen(argv, **{"stdin": subprocess.DEVNULL, **PIPES, **options})
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def opened(self, *args):
        done = self.typed("open", *args)
        self.assert_ended(done, 0)
        self.addCleanup(self.typed, "close", box := done.stdout.strip())
        return box


@host_only
class Sandboxes(Live):
    settings = {"profiles": {"small": {"limits": {"streamMaxBytes": MIB}}}}

    def test_commands_share_a_sandbox_until_it_is_closed(self):
        here = self.folder()
        (here / "given").write_text("in")
        box = self.opened("--env", "A=from open", "--env", "B=old", "--input", here / "given")
        self.assertRegex(self.typed("ps").stdout, f"{box} +open ")
        script = 'cat - /workspace/input/given >f; echo "$A, $B, $PWD"; echo no >&2; exit 3'
        options = ["--env", "B", "--cwd", "/tmp"]
        done = self.typed(
            "exec", box, *options, "--", "bash", "-c", script, stdin="std", env={"B": "a=b"}
        )
        self.assertEqual(
            (done.returncode, done.stdout, done.stderr), (3, "from open, a=b, /tmp\n", "no\n")
        )
        self.assert_ended(self.typed("exec", box, "cp", "-v", "/tmp/f", "/workspace/output"), 0)
        self.assert_ended(self.typed("close", box, "--output", here / "out"), 0, "")
        self.assertEqual((here / "out/f").read_text(), "stdin")
        self.assert_ok(json.loads(self.typed("close", "--json", box).stdout))
        self.assert_ended(self.typed("exec", box, "true"), 125, says="sandbox_ended")

    def test_exit_codes_and_mistakes(self):
        box = self.opened()
        for name, args, code, says in (
            ("exec", [box, "--timeout", "100ms", "sleep", "600"], 124, "timeout"),
            ("exec", [box, "no-such-program"], 127, "no-such-program"),
            ("exec", [box, "bash", "-c", "kill -SEGV $$"], 139, ""),
            ("exec", [box, "--cwd", "/no/such", "true"], 125, "cannot enter"),
            ("exec", [box, "--env", "=1", "true"], 125, "the name is empty"),
            ("exec", [box, "--org", "other", "true"], 125, "the org other has no sandbox"),
            ("close", ["no/such"], 125, "`ps` lists the open ones"),
            ("close", [box, "--evidence", "/no/such/file"], 125, "cannot write /no/such/file"),
            ("open", ["--profile", "nope"], 126, "unknown_profile"),
            ("open", ["--image", "nope"], 126, "nope"),
            ("run", ["--snapshot", "nope", "true"], 126, "nope"),
            ("shell", ["--mount", "/data"], 125, "state=RUN,at=DIR"),
            ("exec", [box, "true"], 0, ""),
        ):
            with self.subTest(name=name, args=args):
                self.assert_ended(self.typed(name, *args), code, "", says)

    def test_exec_cuts_nothing_and_ends_its_program_when_it_is_ended(self):
        box, data = self.opened("--profile", "small"), os.urandom(3 * MIB)
        stdout, stderr = self.launched("exec", box, "cat", stdin=subprocess.PIPE).communicate(data)
        self.assertEqual(
            (hashlib.sha256(stdout).digest(), stderr), (hashlib.sha256(data).digest(), b"")
        )
        for end, code in (
            (lambda process: process.stdout.close(), 141),
            (subprocess.Popen.terminate, 143),
            (subprocess.Popen.kill, -signal.SIGKILL),
        ):
            process = self.launched("exec", box, "yes")
            self.assertEqual(process.stdout.readline(), b"y\n")
            path = f"/proc/{self.supervisor.wait_for_program('yes').pid}"
            end(process)
            self.assertEqual(process.wait(), code)
            wait_for(lambda path=path: not os.path.exists(path), "the program to end")

    def test_the_chain_verifies_only_when_it_is_whole(self):
        here = self.folder()
        (here / "opening").write_text(self.typed("open", "--json").stdout)
        box = "{runId}/{id}".format_map(json.loads((here / "opening").read_text()))
        for word in ("one", "two"):
            self.typed("exec", box, "--receipt", here / word, "echo", word)
        self.assert_ended(self.typed("close", box, "--evidence", here / "chain"), 0)
        chain = (here / "chain").read_text().splitlines()
        opening, *receipts, result = chain
        key = self.supervisor.root / ("evidence.pub" if machine.production() else "development.pub")

        def verified(lines, *more):
            return cli("verify", *MODE, "--public-key", key, *more, "-", stdin="\n".join(lines))

        receipt, beside = (here / "two").read_text(), ["--opening", here / "opening"]
        for lines, more, says in (
            (chain, [], f"all of its {len(receipts)} command(s)"),
            ([opening], [], "says nothing of its end"),
            ([result], beside, "receipts were not checked"),
            ([receipt], beside, "ended ok"),
        ):
            self.assertIn(says, verified(lines, *more).stdout)
        for lines, more, says in (
            ([opening, *receipts[1:], result], [], "(chain)"),
            ([opening, *receipts[:-1], result], [], "(chain)"),
            ([opening, *receipts], [], "has no result"),
            ([*chain, receipts[0]], [], "goes on after its result"),
            ([line.replace('"two"', '"owt"') for line in chain], [], "(content): line"),
            ([receipt.replace('"exitCode": 0', '"exitCode": 1')], beside, "(signature)"),
            ([receipt], [], "pass --opening"),
        ):
            self.assert_ended(verified(lines, *more), 1, "", says)

    def test_forward_through_a_gateway(self):
        site, _, gateway = open_site(self, self.supervisor)
        remote = [*MODE, "--org", ORG, "--url", gateway.url, "--token-file", site.file(site.token)]
        remote += ["--public-key", self.supervisor.root / "development.pub"]
        box = cli("open", *remote).stdout.strip()
        self.addCleanup(cli, "close", *remote, box)

        def launched(name, *args):
            argv = [machine.binary(), name, *remote, box, *args]
            process = self.enterContext(subprocess.Popen(argv, stdin=subprocess.DEVNULL, **PIPES))
            self.addCleanup(process.kill)
            return process

        forward = launched("forward", "8000")
        host, port = forward.stdout.readline().decode().split(":")
        self.assertEqual(host, "127.0.0.1")
        with socket.create_connection((host, int(port))) as early:
            self.assertEqual(early.recv(1), b"")
        self.assertIn(b"cannot connect to port 8000", forward.stderr.readline())
        self.assertEqual(launched("exec", "python3", "-c", ECHO_SERVER).stdout.read(6), b"ready\n")
        peers = [self.enterContext(socket.create_connection((host, int(port)))) for _ in range(2)]
        for peer in reversed(peers):
            peer.sendall(data := os.urandom(200_000))
            peer.shutdown(socket.SHUT_WR)
            self.assertTrue(self.enterContext(peer.makefile("rb")).read() == data)
        self.assert_ended(cli("close", *remote, box), 0)
        self.assertEqual(forward.wait(), 0)

    def test_another_runs_state_is_mounted(self):
        run = fresh("run")
        self.assert_ended(
            self.typed("artifact put", "--run", run, "--state", "-", "f", stdin="x"), 0
        )
        for name in ("run", "shell"):
            done = self.typed(name, "--mount", f"state={run},at=/data", "cat", "/data/f")
            self.assert_ended(done, 0, "x")

    @needs("/usr/bin/busybox")
    def test_an_image_without_bash(self):
        busybox = file("bin/busybox", Path("/usr/bin/busybox").read_bytes())
        name = put_image(self.supervisor, layer(busybox, symlink("bin/sh", "busybox")))
        root = ["--org", ORG, "--image", name, "--env", "A=1"]
        script = "echo $A >/f && read -r line </f && echo $line"
        self.assert_ended(self.typed("shell", *root, stdin=script), 0, "1\n")
        self.assert_ended(self.sandboxed(*root, "sh", stdin=script), 0, "1\n")
        done = self.sandboxed(*root, "--read-only-root", "sh", stdin=script)
        self.assert_ended(done, 1, "", "Read-only file system")

    def test_open_leaves_a_development_daemon_until_its_last_sandbox_ends(self):
        root = self.folder() / "root"

        def typed(name, *args):
            service = ["--development", "--socket", root / "none"]
            return cli(*name.split(), *service, *args, env={"HUMANWORK_SANDBOX_ROOT": str(root)})

        first, second = (typed("open", *flags).stdout.strip() for flags in (["--state"], []))
        for box in (first, second):
            self.addCleanup(typed, "close", box)
        self.assert_ended(typed("close", second), 0)
        self.assertIn(first, typed("ps").stdout)
        self.assert_ended(typed("exec", first, "bash", "-c", "echo x >/workspace/state/f"), 0)
        self.assert_ended(typed("close", first), 0)
        wait_for(lambda: not (root / "standing.sock").exists(), "the daemon to end")
        self.assert_ended(typed("exec", first, "true"), 125, says="no development daemon runs")
        self.assert_ended(typed("artifact get", "--state", "f"), 0, "x\n")


@host_only
class Terminals(Live):
    def test_a_person_works_in_a_shell(self):
        out = self.folder()
        terminal = Terminal(self, "shell", "--output", out)
        terminal.type(b"stty size; sleep 600\r")
        terminal.expect(b"30 100\r\n")
        self.supervisor.wait_for_program("sleep")
        terminal.type(b"\x03")
        terminal.expect(b"^C")
        terminal.type(b"echo $? >/workspace/output/status; exit 7\r")
        self.assertEqual(terminal.ending(), (7, True))
        self.assertEqual((out / "status").read_text(), "130\n")

    def test_a_shell_without_a_terminal_reads_a_script(self):
        self.assert_ended(self.typed("shell", stdin="test -t 0 || echo $((6 * 7))"), 0, "42\n")

    def test_the_size_follows_and_every_ending_restores_the_terminal(self):
        for command in (["run", "--timeout", "10m"], ["shell"]):
            for end, code in (
                (lambda terminal: terminal.process.terminate(), 143),
                (lambda terminal: terminal.process.send_signal(signal.SIGQUIT), 131),
                (lambda terminal: terminal.type(b"\x1d" * 3), 137),
            ):
                with self.subTest(command=command, code=code):
                    terminal = Terminal(self, *command, "python3", "-c", SHOW_SIZES)
                    terminal.expect(b"size 100 30\r\n")
                    termios.tcsetwinsize(terminal.leader, (40, 120))
                    terminal.expect(b"size 120 40\r\n")
                    self.assertTrue(terminal.is_raw())
                    end(terminal)
                    self.assertEqual(terminal.ending(), (code, True))

    def test_run_is_interactive(self):
        code = "print(input('name? ').upper(), open(0).isatty())"
        terminal = Terminal(self, "run", "--timeout", "10m", "python3", "-c", code)
        terminal.expect(b"name? ")
        terminal.type(b"ada\r")
        terminal.expect(b"ADA True\r\n")
        self.assertEqual(terminal.ending(), (0, True))


@host_only
class Pipes(Live):
    def test_an_idle_pipe_does_not_hold_run_up(self):
        for flags in ([], ["--json"]):
            process = self.started(*flags, "--", "echo", "done", stdin=subprocess.PIPE)
            self.assertIn(b"done", process.stdout.read())
            self.assertEqual((process.wait(), process.stderr.read()), (0, b""))

    def test_run_passes_input_on_as_it_comes(self):
        options = {"stdin": subprocess.PIPE, "preexec_fn": lambda: os.set_blocking(0, False)}
        process = self.started("--", "cat", bufsize=0, **options)
        for line in (b"one\n", b"two\n"):
            process.stdin.write(line)
            self.assertEqual(process.stdout.readline(), line)
        self.assertEqual((process.communicate(), process.returncode), ((b"", b""), 0))

    def test_a_program_may_stop_reading(self):
        with open("/dev/zero", "rb") as endless:
            process = self.started("--", "head", "-c", "3", stdin=endless)
        self.assertEqual((process.communicate(), process.returncode), ((bytes(3), b""), 0))

    def test_a_used_id_does_not_answer_for_new_input(self):
        job = ["--run", fresh("run"), "--id", "op_1", "--", "true"]
        codes = [self.started(*job, stdin=subprocess.PIPE).wait() for _ in range(2)]
        self.assertEqual(codes, [0, 125])

    def test_variables_stay_text(self):
        done = self.sandboxed("--env", "A=$(id) 'x'\n=", "--", "printenv", "A")
        self.assert_ended(done, 0, "$(id) 'x'\n=\n")
