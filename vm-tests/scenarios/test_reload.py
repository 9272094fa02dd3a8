"""`reload` takes up a changed manifest and new programs, and leaves what is running alone."""

import hashlib
import json
import signal

from harness import Scenario, exec_argv, host_only, wait_for
from harness.box import opened


class Reload(Scenario):
    def start(self, is_pinned=False):
        self.programs, self.daemon = self.folder(), self.new_supervisor()
        self.manifest, self.file = self.daemon.manifest, self.daemon.manifest_file
        default = self.manifest["profiles"]["default"]
        mount = {"source": str(self.programs), "target": "/opt/extra"}
        self.manifest["runtimes"][default["runtime"]]["mounts"].append(mount)
        default["executables"].append("/opt/extra")
        self.file.write_text(json.dumps(self.manifest))
        self.settings_text = self.daemon.config_file.read_text()
        if is_pinned:
            self.pin()
        self.daemon.start()

    def pin(self):
        pin = "sha256:" + hashlib.sha256(self.file.read_bytes()).hexdigest()
        self.daemon.config_file.write_text(f'pins.manifest = "{pin}"\n{self.settings_text}')

    def add_profile(self):
        self.manifest["profiles"]["added"] = self.manifest["profiles"]["default"]
        self.file.write_text(json.dumps(self.manifest))

    def added(self):
        return self.daemon.run(exec_argv(["true"], profile="added"))

    def test_what_is_running_keeps_its_policy(self):
        self.start()
        box = opened(self.daemon)
        self.assert_result(self.added(), reason="unknown_profile")
        del self.manifest["profiles"]["agent"]
        self.add_profile()
        said = self.daemon.cli("reload").stdout
        self.assert_ok(result := self.added())
        self.assertIn(result["operationManifestHash"], said)
        self.assertEqual(box.run(["cat", "/etc/hostname"])["stdout"], b"sandbox\n")
        self.assert_ok(box.close(), operationManifestHash=box.opening["operationManifestHash"])
        self.assertNotEqual(result["operationManifestHash"], box.opening["operationManifestHash"])
        self.daemon.assert_nothing_remains()

    @host_only
    def test_a_hangup_finds_a_new_program(self):
        self.start()
        (self.programs / "new").write_text("#!/usr/bin/bash\necho new\n")
        (self.programs / "new").chmod(0o755)

        def run():
            return self.daemon.run(exec_argv(["/opt/extra/new"], allow=["bash"]))

        self.assert_result(run(), reason="executable_not_found")
        self.daemon.daemon.signal(signal.SIGHUP)
        wait_for(lambda: run()["stdout"] == "new\n", "the new program")

    @host_only
    def test_a_bad_manifest_changes_nothing(self):
        self.start()
        before = self.daemon.run(exec_argv(["true"]))["operationManifestHash"]
        self.manifest["profiles"]["default"]["runtime"] = "none"
        self.add_profile()
        refused = self.daemon.cli("reload")
        self.assertEqual(refused.returncode, 1)
        self.assertRegex(refused.stderr, r"nothing was reloaded: .*line 1: profiles\.\w+\.runtime")
        self.assert_ok(self.daemon.run(exec_argv(["true"])), operationManifestHash=before)

    @host_only
    def test_a_pin_holds_until_it_is_updated(self):
        self.start(is_pinned=True)
        self.add_profile()
        self.assertIn("but its pin is", self.daemon.cli("reload").stderr)
        self.assert_refused(self.daemon.post(exec_argv(["true"])), 503, "host_not_ready")
        self.pin()
        self.daemon.cli("reload")
        self.assert_ok(self.added())
