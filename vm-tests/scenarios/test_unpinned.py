"""A change to a file that has no pin is no outage: the daemon goes on with what it read."""

import shutil

from harness import NO_POOL, Scenario, exec_argv, host_only, machine, wait_for

TAKE_UP = "run `sandbox-supervisor reload`, or for bubblewrap restart the supervisor"
HASHES = ("bwrapHash", "operationManifestHash", "seccompProfileHash")


class Unpinned(Scenario):
    def setUp(self):
        folder = self.folder()
        self.bwrap = folder / "bwrap"
        shutil.copy(shutil.which("bwrap"), self.bwrap)
        self.lists = shutil.copytree(machine.REPO / "policy/seccomp", folder / "seccomp")
        config = {"bwrap": self.bwrap, "seccompDir": self.lists, **NO_POOL}
        self.daemon = self.start_supervisor(config=config)

    def not_taken_up(self):
        checks = self.daemon.health()["checks"]
        return {check["name"]: check["ok"] for check in checks if check["fix"] == TAKE_UP}

    def test_an_edit_a_removal_and_a_new_bubblewrap_are_warnings(self):
        before, status = self.daemon.run(exec_argv(["true"])), self.daemon.health()["status"]
        manifest = self.daemon.manifest_file
        original = manifest.read_text()
        manifest.write_text("half of an edit")
        (self.lists / "exec-argv-allowlist.json").unlink()
        self.bwrap.unlink()
        shutil.copy(shutil.which("false"), self.bwrap)

        for _ in range(2):
            result = self.daemon.run(exec_argv(["true"]))
            self.assert_ok(result, **{name: before[name] for name in HASHES})
        changed = dict.fromkeys(("bwrap", "manifest", "seccompExecArgv"), True)
        self.assertEqual(self.not_taken_up(), changed)
        self.assertEqual(self.daemon.health()["status"], status)
        wait_for(lambda: self.daemon.log().count("goes on with what it read") == 3, "a line each")
        manifest.write_text(original)
        self.assertNotIn("manifest", self.not_taken_up())

    @host_only
    def test_a_write_into_the_bubblewrap_that_runs_is_no_go(self):
        with self.bwrap.open("ab") as file:
            file.write(b"\0")
        self.assert_refused(self.daemon.post(exec_argv(["true"])), 503, "host_not_ready")
        self.assertEqual(self.not_taken_up(), {"bwrap": False})
