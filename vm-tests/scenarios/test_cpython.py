"""Parts of CPython's own test suite must end the same way inside a sandbox as outside."""

import os
import shutil
from xml.etree import ElementTree

from harness import Scenario, command, deadline, exec_argv, fresh, host_only, needs, slow

# Protocols that no sandbox has. Outside, their tests could reach past the namespace.
OTHER_PROTOCOLS = [
    "*VSOCK*",
    "*CAN*",
    "*ISOTP*",
    "*J1939*",
    "*RDS*",
    "*TIPC*",
    "*SCTP*",
    "*UDPLITE*",
    "*Bluetooth*",
    "*QIPC*",
]


def regrtest(module, report):
    ignored = [word for pattern in OTHER_PROTOCOLS for word in ("--ignore", pattern)]
    return ["/usr/bin/python3", "-m", "test", "-v", *ignored, "--junit-xml", report, module]


def verdicts(report):
    """Each test's name with "" if it passed, and otherwise what became of it."""
    bad = ("error", "failure", "skipped")
    return {
        case.get("name"): " ".join(
            f"{e.tag}: {e.get('message') or e.text}" for e in case if e.tag in bad
        )
        for case in ElementTree.fromstring(report).iter("testcase")
        if case.get("name")
    }


@slow
@host_only
@deadline(3600)
@needs("/usr/lib/python3.11/test/test_os.py", "ip", "unshare")
class Suite(Scenario):
    settings = {"profiles": {"build": {"limits": {"timeoutMs": 1_800_000}}}}

    def outside(self, module):
        """As an ordinary user, with a loopback and no other network."""
        folder, user = self.folder(), "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(folder, user)
        alone = [
            "unshare",
            "--net",
            "--map-root-user",
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "-",
        ]
        ordinary = ["unshare", "--map-user=65532", "--map-group=65532"]
        clean = ["env", "-i", "PATH=/usr/bin", "LANG=C.UTF-8", f"HOME={folder}", f"TMPDIR={folder}"]
        argv = [*alone, *ordinary, *clean, *regrtest(module, folder / "report.xml")]
        done = command(*argv, user=user, cwd=folder, check=False)
        self.assertTrue((folder / "report.xml").exists(), done.stdout[-2000:] + done.stderr)
        return verdicts((folder / "report.xml").read_bytes())

    def inside(self, module):
        api, run = self.supervisor, fresh("run")
        dispatch = exec_argv(
            regrtest(module, "/workspace/output/report.xml"),
            allowAll=True,
            run=run,
            profile="build",
            timeoutMs=1_800_000,
            onOutputCap="truncate",
        )
        result = api.run(dispatch)
        self.assertTrue(result["artifacts"], f"{result['message']} {result['stdout'][-2000:]}")
        return verdicts(api.download(run, "report.xml"))

    def differences(self, module):
        outside, inside = self.outside(module), self.inside(module)
        passed = [name for name, verdict in outside.items() if not verdict]
        self.assertGreater(len(passed), 30)
        differing = {name: why for name in passed if (why := inside.get(name, "not run"))}
        print(f"{module}: {len(passed)} pass outside, {len(differing)} of them not inside")
        return differing

    def compare(self, module):
        # Some of these tests are timed, so a difference counts if it comes twice.
        if first := self.differences(module):
            again = self.differences(module)
            self.assertEqual([f"{name} {again[name]:.200}" for name in again if name in first], [])

    def test_os(self):
        self.compare("test_os")

    def test_subprocess(self):
        self.compare("test_subprocess")

    def test_threading(self):
        self.compare("test_threading")

    def test_asyncio(self):
        self.compare("test_asyncio")

    def test_socket(self):
        self.compare("test_socket")

    def test_tempfile(self):
        self.compare("test_tempfile")

    def test_shutil(self):
        self.compare("test_shutil")

    def test_signal(self):
        self.compare("test_signal")

    def test_multiprocessing(self):
        self.compare("test_multiprocessing_fork")
