"""Live sandboxes through the Python client, on the socket and through a gateway behind HAProxy."""

import asyncio
import http.client
import io
import json
import os
import socket
import sys
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from unittest import mock

from harness import MIB, ORG, Scenario, command, host_only, machine, needs, wait_for
from harness.clients import CLIENT_ENV, first_snippet
from harness.site import open_balanced_site

# isort: split
import sandbox_supervisor as sdk
from sandbox_supervisor import _place, _tar

ECHO = """
import socket
server = socket.create_server(("127.0.0.1", 7000))
print("listening", flush=True)
while connection := server.accept()[0]:
    with connection:
        while data := connection.recv(1 << 16):
            connection.sendall(data)
"""
ATTACH = """
import json, sys
from sandbox_supervisor import Client
box = Client(**json.loads(sys.argv[1])).attach(sys.argv[2])
job = box.job("waiting")
job.write("from afar\\n")
job.close_stdin()
print(job.wait().stdout, box.shell("echo $KEPT").stdout, box.run(["printenv", "GIVEN"]).stdout)
"""


def read_until(job, wanted):
    seen = ""
    while wanted not in seen:
        chunk = job.read()
        assert chunk, f"it ended without {wanted!r}: {seen!r}"
        seen += chunk.text
    return seen


class WithBox(Scenario):
    @property
    def options(self):
        return {"socket": str(self.supervisor.socket), "development": not machine.production()}

    @cached_property
    def client(self):
        return self.enterContext(sdk.Client(**self.options, manifest=self.supervisor.manifest))

    @cached_property
    def box(self):
        return self.enterContext(self.client.open())


class OnEveryRoute:
    def test_a_shell_and_a_python_that_last(self):
        box = self.box
        box.shell("cd /tmp && export A=1 && twice() { echo $1$1; }")
        result = box.shell("twice $A; pwd >&2; false")
        self.assertEqual((result.stdout, result.stderr, result.exit_code), ("11\n", "/tmp\n", 1))
        result = box.run(
            ["sh", "-c", "pwd; echo $B; cat"], cwd="/usr", env={"B": "2"}, stdin=b"\xff"
        )
        self.assertEqual(result.stdout_data, b"/usr\n2\n\xff")
        self.assertIsNone(box.python("x = 41").value)
        self.assertEqual(box.python("x + 1").value, "42")
        closed = box.close()
        self.assertIs(box.close(), closed)
        self.assertEqual(closed.raw["extensions"]["live"]["receipts"], len(box.receipts()))
        self.assertRaises(sdk.SandboxEnded, box.run, ["true"])

    def test_a_terminal(self):
        job = self.box.start(["bash", "--norc"], terminal=(24, 80))
        job.resize(30, 100)
        job.write("stty size\n")
        read_until(job, "30 100")
        job.write("exit 7\n")
        result = job.wait()
        self.assertEqual(result.exit_code, 7)
        self.assertIn("30 100", result.stdout)

    def test_a_job_loses_nothing_with_its_connection(self):
        job = self.box.start(["cat"])
        for number in range(3):
            job.write(f"{number}\n")
            self.assertEqual(job.read().text, f"{number}\n")
            self.assertRaises(TimeoutError, job.read, 0.01)
            job._command._exchange._sock.shutdown(socket.SHUT_RDWR)
        job.close_stdin()
        self.assertEqual((list(job), job.wait().stdout), ([], "0\n1\n2\n"))

    def test_another_process_attaches(self):
        box = self.enterContext(self.client.open(env={"GIVEN": "at open"}))
        box.shell("KEPT=yes")
        box.start(["cat"], id="waiting")
        self.assertEqual(box.jobs(), ["waiting"])
        options = json.dumps(self.options)
        said = command(sys.executable, "-c", ATTACH, options, box.id, env=CLIENT_ENV).stdout
        self.assertEqual(said, "from afar\n yes\n at open\n\n")
        self.assertEqual(box.close().status, "ok")

    def test_a_port(self):
        self.assertRaises(ConnectionRefusedError, self.box.connect, 7000)
        read_until(self.box.start(["python3", "-c", ECHO]), "listening")
        data = os.urandom(2 * MIB)
        with self.box.connect(7000) as sock, ThreadPoolExecutor() as threads:
            self.assertIsInstance(sock, socket.socket)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            echoed = threads.submit(sock.makefile("rb").read)
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            self.assertTrue(echoed.result() == data)

    def test_a_folder_goes_there_and_back(self):
        here, back, files = self.folder() / "project", self.folder(), self.box.files
        (here / "empty").mkdir(parents=True)
        odd = os.fsdecode(b"odd \n\xff" + b"x" * 120)
        (here / odd).write_bytes(content := os.urandom(MIB + 1))
        (here / odd).chmod(0o751)
        (here / "link").symlink_to(odd)
        files.upload(here)
        self.assertEqual([one.name for one in files.list("project")], ["empty", "link", odd])
        self.box.shell("ln -s /etc/passwd project/out")
        with self.assertWarnsRegex(sdk.SkippedWarning, "may lead out"):
            files.download("project", back)
        self.assertEqual(sorted(os.listdir(back / "project")), ["empty", "link", odd])
        self.assertTrue((back / "project/link").read_bytes() == content)
        there, again = (here / odd).stat(), (back / "project" / odd).stat()
        self.assertEqual((again.st_mode, again.st_mtime_ns), (there.st_mode, there.st_mtime_ns))

    def test_asyncio(self):
        async def work():
            async with sdk.AsyncClient(**self.options) as client, client.open() as box:
                results = await asyncio.gather(*(box.run(["echo", str(n)]) for n in range(8)))
                self.assertEqual([int(one.stdout) for one in results], list(range(8)))
                await box.files.write("echo.py", ECHO)
                async for _ in await box.start(["python3", "echo.py"], id="server"):
                    break
                reader, writer = await box.connect(7000)
                writer.write(b"hello")
                writer.write_eof()
                self.assertEqual(await reader.read(), b"hello")
                writer.close()
                waiting = asyncio.create_task(box.run(["sleep", "600"], id="dropped"))
                while "dropped" not in await box.jobs():
                    await asyncio.sleep(0.01)
                waiting.cancel()
                self.assertEqual(
                    (await (await box.job("dropped")).wait(check=False)).status, "cancelled"
                )
                again = await client.attach(box.id)
                self.assertEqual((await again.python("6 * 7")).value, "42")

        asyncio.run(work())


@host_only
class OnTheSocket(OnEveryRoute, WithBox):
    def test_statuses_raise_unless_unchecked(self):
        with self.assertRaises(sdk.OperationTimedOut) as caught:
            self.box.run(["sleep", "600"], timeout=0.05)
        self.assertEqual(caught.exception.result.reason, "timeout")
        self.assertEqual(self.box.shell("sleep 600", timeout=0.05, check=False).status, "timeout")
        self.assertRaises(sdk.OperationDenied, self.box.start, ["no-such-program"])
        self.assertRaises(sdk.OperationDenied, self.client.open, profile="no-such-profile")
        job = self.box.start(["sleep", "600"])
        self.assertRaises(TimeoutError, job.wait, 0.01)
        job.signal(15)
        self.assertEqual(job.wait().signal, 15)

    def test_bad_input_is_named(self):
        box, client = self.box, self.client
        self.assertRaisesRegex(TypeError, "no shell splits", box.run, "ls -l")
        self.assertRaisesRegex(TypeError, "no option timeot", box.shell, "ls", timeot=1)
        self.assertRaisesRegex(sdk.RequestRefused, "env: ", box.run, ["env"], env={"A=B": ""})
        self.assertRaisesRegex(sdk.RequestRefused, "idle: ", client.open, idle=0)
        self.assertRaisesRegex(sdk.RequestRefused, "RUN/ID", client.attach, "box")
        self.assertRaisesRegex(sdk.RequestRefused, "not_found", client.attach, "no/box")
        self.assertRaisesRegex(sdk.RequestRefused, "not_found", box.job, "none")

    def test_an_id_runs_once_and_a_clash_cancels_nothing(self):
        once = ["sh", "-c", "echo x >>count; cat count"]
        self.assertEqual([self.box.run(once, id="once").stdout for _ in "12"], ["x\n"] * 2)
        job = self.box.start(["cat"], id="taken")
        self.assertRaisesRegex(sdk.RequestRefused, "duplicate_id", self.box.run, once, id="taken")
        job.close_stdin()
        self.assertEqual(job.wait().exit_code, 0)

    def test_large_input_scripts_and_cut_output(self):
        self.assertEqual(int(self.box.run(["wc", "-c"], stdin=bytes(9 * MIB)).stdout), 9 * MIB)
        self.assertEqual(self.box.run(["true"], stdin=bytes(9 * MIB)).exit_code, 0)
        self.box.shell(f"BIG={'x' * 2 * MIB}")
        self.assertEqual(
            self.box.shell("echo ${#BIG}; ls -A /tmp | grep script").stdout, f"{2 * MIB}\n"
        )
        result = self.box.run(["seq", "100000"], output_max_bytes=1000)
        self.assertRegex(result.stdout, r"(?s)\A1\n2\n.{900,1000}\n100000\n\Z")
        self.assertIn("output_max_bytes", str(result.hints[0]))

    def test_cwd_and_env_are_for_one_call_of_the_shell(self):
        self.box.files.mkdir("a b")
        said = self.box.shell('echo "${PWD##*/} $A"', cwd="a b", env={"A": "'$x"}).stdout
        self.assertEqual(said, "a b '$x\n")
        self.assertEqual(self.box.shell('echo "$PWD$A"').stdout, "/home/user\n")

    def test_python_gives_errors_displays_and_contexts(self):
        python = self.box.python
        result = python("import sys; x = 1; print('out'); print('err', file=sys.stderr); 1 / 0")
        self.assertEqual((result.stdout, result.stderr), ("out\n", "err\n"))
        self.assertEqual(str(result.error), "ZeroDivisionError: division by zero")
        self.assertEqual(python("x", context="other").error.name, "NameError")
        shown = "class A:\n _repr_html_ = lambda _: '<b>'\n _repr_png_ = lambda _: b'\\x89PNG'\nA()"
        self.assertEqual((python(shown).html, python(shown).images), ("<b>", [b"\x89PNG"]))
        self.box.run(["python3", "-m", "venv", "--without-pip", "/tmp/venv"])
        self.assertEqual(python("import sys; sys.prefix", venv="/tmp/venv").value, "'/tmp/venv'")
        with ThreadPoolExecutor() as threads:
            running = threads.submit(python, "import time; open('began', 'w'); time.sleep(600)")
            wait_for(lambda: self.box.files.exists("began"), "the code to begin")
            self.box.interrupt()
            self.assertEqual(running.result().error.name, "KeyboardInterrupt")
        self.assertEqual(python("x").value, "1")

    def test_files_fail_as_local_ones_do(self):
        files = self.box.files
        files.write("/tmp/d/a", "é", mode=0o600)
        files.move("/tmp/d/a", "/tmp/d/b")
        info = files.stat("/tmp/d/b")
        self.assertEqual((info.kind, info.bytes, info.mode), ("file", 2, 0o600))
        self.assertEqual(files.read("/tmp/d/b").decode(), "é")
        self.assertRaisesRegex(FileNotFoundError, "/tmp/d/a", files.read, "/tmp/d/a")
        self.assertRaises(IsADirectoryError, files.write, "/tmp/d", bytes(MIB))
        self.assertRaises(FileExistsError, files.mkdir, "/tmp/d/b")
        files.mkdir("/tmp/d")
        files.remove("/tmp/d")
        self.assertFalse(files.exists("/tmp/d"))

    def test_a_large_file_streams(self):
        source, target = self.folder() / "large", self.folder() / "again"
        source.write_bytes(os.urandom(MIB) * 32)
        box = self.box
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        box.files.upload(source, "/tmp")
        box.files.download("/tmp/large", target)
        self.assertLess(tracemalloc.get_traced_memory()[1], 12 * MIB)
        self.assertTrue(target.read_bytes() == source.read_bytes())

    def test_a_hostile_tar_writes_nothing_outside(self):
        root = self.folder()

        def unpack(*members):
            archive = io.BytesIO()
            with tarfile.open(fileobj=archive, mode="w") as tar:
                for name, kind, target in members:
                    member = tarfile.TarInfo(name)
                    member.type, member.linkname = kind, target
                    tar.addfile(member)
            return _tar.unpack(archive, root / "in", False)

        for member in (("../x", tarfile.REGTYPE, ""), ("x", tarfile.LNKTYPE, "/etc/passwd")):
            self.assertRaises(sdk.ProtocolError, unpack, member)
        through = ("a", tarfile.SYMTYPE, str(root)), ("a/x", tarfile.REGTYPE, "")
        skipped = unpack(*through, ("null", tarfile.CHRTYPE, ""))
        self.assertEqual([one.reason for one in skipped], ["not_regular", "conflict"])
        self.assertEqual(
            [str(one.relative_to(root)) for one in root.rglob("*")], ["in", "in/a", "in/a/x"]
        )

    def test_an_http_library_takes_the_socket(self):
        self.box.files.write("index.html", "served")
        server = self.box.start(["python3", "-u", "-m", "http.server", "-b", "127.0.0.1", "8000"])
        read_until(server, "Serving")
        connection = http.client.HTTPConnection("localhost")
        connection.sock = self.box.connect(8000)
        connection.request("GET", "/")
        self.assertEqual(connection.getresponse().read(), b"served")

    def test_threads_share_it_and_an_unread_job_leaves_no_backlog(self):
        box = self.box
        self.box.start(["true"], id="unread")
        wait_for(lambda: not box.jobs(), "the job's end")
        with mock.patch.object(_place, "_WAITING_MAX", 8), ThreadPoolExecutor(8) as threads:
            said = threads.map(lambda n: int(box.run(["echo", str(n)]).stdout), range(64))
            self.assertEqual(list(said), list(range(64)))
        self.assertGreater(box._box.place._chain.length, 8)
        self.assertEqual([receipt["seq"] for receipt in box.receipts()], list(range(1, 66)))

    def test_one_thread_reads_a_job_while_another_waits_for_it(self):
        job = self.box.start(["cat"])
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(job.wait)
            for number in "0123456789":
                job.write(number)
                self.assertEqual(job.read().text, number)
            job.close_stdin()
        self.assertEqual(waiting.result().stdout, "0123456789")

    def test_a_receipt_that_is_held_back_fails_the_close(self):
        box = self.client.open()
        box.start(["true"])
        with mock.patch.object(_place.Place, "_fetch", mock.AsyncMock()):
            self.assertRaisesRegex(sdk.EvidenceError, "live.receipts", box.close)
        self.assertEqual(box.close().status, "ok")

    def test_inputs_outputs_and_state_are_the_runs(self):
        self.box.files.write("/workspace/output/own", "own")
        self.assertEqual([file.path for file in self.box.close().artifacts], ["own"])
        self.assertEqual(self.client.files.read("own"), b"own")
        self.client.files.write("given", "given")
        with self.client.open(inputs=["given"], state=True) as box:
            box.shell("cp /workspace/input/given /workspace/state/kept")
        self.assertEqual(self.client.state.read("kept"), b"given")

    def test_one_shot_shell_and_env(self):
        self.assertEqual(self.client.shell("echo $A | tr a b", env={"A": "a a"}).stdout, "b b\n")
        self.assertEqual(self.client.run(["printenv", "A"], env={"A": "$x"}).stdout, "$x\n")
        self.assertEqual(self.client.shell(f"#{'é' * 100_000}\necho $#").stdout, "0\n")

    def test_the_first_snippet_of_the_guide(self):
        env = CLIENT_ENV | {"HUMANWORK_SANDBOX_SUPERVISOR_SOCK": str(self.supervisor.socket)}
        said = command(sys.executable, "-c", first_snippet("docs/live.md", "python"), env=env)
        self.assertEqual(said.stdout.split(), ["/tmp", "1", "42", "ok"])


@host_only
@needs("haproxy", "openssl")
class ThroughAGateway(OnEveryRoute, WithBox):
    @cached_property
    def options(self):
        site, gateway = open_balanced_site(self, self.supervisor)
        return {
            "url": gateway.url,
            "token": site.token,
            "org": ORG,
            "development": True,
            "pin_file": str(self.folder() / "pins"),
        }
