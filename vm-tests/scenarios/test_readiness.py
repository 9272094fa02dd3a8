"""GO where every primitive works; elsewhere NO_GO with causes, and no work without the flag."""

import json
import os
import signal
import stat
from pathlib import Path

from harness import (
    Scenario,
    artifact_write,
    bash,
    exec_argv,
    guest_only,
    host_only,
    kernel,
    python,
    slow,
)

ORDINARY_USER = "nobody" if os.geteuid() == 0 else None


@guest_only
class Go(Scenario):
    def assert_go(self, supervisor):
        health = supervisor.get("/v1/sandbox/health").expect(200).json
        self.assert_result(health, status="GO", proxyOnly="NO_GO")
        self.assertEqual(supervisor.cli("health").returncode, 0)
        self.assertIn("BEGIN PUBLIC KEY", (supervisor.root / "evidence.pub").read_text())
        return supervisor.run(exec_argv(["true"]))

    def test_on_xfs_with_project_quotas(self):
        supervisor = self.supervisor
        [io] = self.assert_go(supervisor)["limits"]["ioMax"]
        self.assertEqual(os.makedev(io["major"], io["minor"]), supervisor.root.stat().st_dev)
        self.assertEqual(stat.S_IMODE(supervisor.socket.stat().st_mode) & ~0o660, 0)
        self.assertEqual(supervisor.daemon.show("Delegate"), {"Delegate": "yes"})
        self.assertEqual(kernel.process(supervisor.pid).cgroup().parent, supervisor.daemon.cgroup)

    def test_on_a_root_without_quotas_and_after_a_restart(self):
        supervisor = self.start_supervisor(quotas=False)
        [io] = self.assert_go(supervisor)["limits"]["ioMax"]
        runs = supervisor.footprint.visible_root / "runs"
        self.assertEqual(os.makedev(io["major"], io["minor"]), runs.stat().st_dev)
        self.assertTrue(Path(f"/sys/dev/block/{io['major']}:{io['minor']}/loop").exists())
        supervisor.upload("run", "kept", b"kept")
        self.assertEqual(supervisor.stop(), 0)
        self.assert_ok(self.assert_go(supervisor.start()))
        self.assertEqual(supervisor.download("run", "kept"), b"kept")


@host_only
class NoGo(Scenario):
    def assert_explained(self, health):
        self.assertEqual(health["status"], "NO_GO")
        failed = [check for check in health["checks"] if not check["ok"]]
        self.assertTrue(failed)
        for check in failed:
            self.assertTrue(check["detail"] and check["fix"], check)
        return failed

    def test_health_without_a_daemon_gives_each_cause_and_its_fix(self):
        idle = self.new_supervisor(user=ORDINARY_USER)
        options = {"env": {"HUMANWORK_SANDBOX_ROOT": str(idle.root)}, "user": ORDINARY_USER}
        text = idle.cli("health", **options)
        self.assertEqual(text.returncode, 1)
        self.assertIn("NO_GO", text.stdout)
        for spelling in ("health", "--health"):
            report = idle.cli(spelling, "--json", **options)
            self.assertEqual(report.returncode, 1)
            for check in self.assert_explained(json.loads(report.stdout)):
                self.assertIn(check["fix"], text.stdout)
        if not Path("/sys/fs/cgroup/cgroup.controllers").exists():
            self.assertIn("v1", text.stdout)

    def test_without_the_flag_a_daemon_answers_health_and_runs_nothing(self):
        for user in {None, ORDINARY_USER}:
            with self.subTest(user=user):
                config = {"cgroupRoot": self.folder()}  # no cgroup, even on a host that is GO
                supervisor = self.start_supervisor(development=False, user=user, config=config)
                self.assert_explained(supervisor.get("/v1/sandbox/health").expect(503).json)
                self.assertEqual(supervisor.cli("health").returncode, 1)
                for request in (bash("echo ran >mark"), artifact_write("mark", "ran")):
                    self.assert_refused(supervisor.post(request), 503, "host_not_ready")
                self.assertEqual(list(supervisor.root.rglob("mark")), [])
                self.assertEqual(supervisor.footprint.processes(), [])

    @slow
    def test_health_gives_up_on_a_daemon_that_does_not_answer(self):
        supervisor = self.start_supervisor()
        supervisor.daemon.signal(signal.SIGSTOP)
        try:
            asked = supervisor.cli("health")
        finally:
            supervisor.daemon.signal(signal.SIGCONT)
        self.assertEqual((asked.returncode, asked.stdout), (1, ""))
        self.assertIn(f"{supervisor.socket}: it did not answer within a minute", asked.stderr)


class Development(Scenario):
    @host_only
    def test_health_stays_no_go(self):
        self.assert_result(self.supervisor.health(), status="NO_GO", development=True)

    def test_as_an_ordinary_user(self):
        supervisor = self.start_supervisor(development=True, user=ORDINARY_USER)
        code = (
            "import os, socket\n"
            "print(os.getpid() < 9, [name for _, name in socket.if_nameindex()])\n"
            f"print(os.path.exists('{supervisor.home}'), open('/workspace/input/in').read())\n"
            "os.makedirs('/tmp/d/e'); os.chmod('/tmp/d', 0); open('out', 'w').write('made')"
        )
        supervisor.upload("run", "in", b"given")
        result = supervisor.run(python(code, run="run", inputs=["in"]))
        self.assert_ok(
            result, stdout="True ['lo']\nFalse given\n", sandboxBackend="linux-bwrap-development"
        )
        self.assertLessEqual({"hostUid", "quota"}, set(result["unenforced"]))
        self.assert_result(result["observed"], seccompMode=2, noNewPrivs=True, capabilities=[])
        self.assert_cleaned_up(result)
        self.assertEqual(supervisor.download("run", "out"), b"made")
        supervisor.assert_nothing_remains()

    @guest_only
    def test_results_are_signed_by_a_key_of_their_own(self):
        supervisor = self.start_supervisor()
        production = supervisor.run(exec_argv(["true"]))
        supervisor.development = True
        development = supervisor.start().run(exec_argv(["true"]))
        self.assert_ok(development, sandboxBackend="linux-bwrap-development")
        self.assertNotEqual(development["signature"]["keyId"], production["signature"]["keyId"])
        self.assertEqual(supervisor.health()["status"], "NO_GO")
