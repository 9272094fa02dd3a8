"""Pins as the NixOS module writes them: an altered or missing asset is NO_GO, and is named."""

import hashlib
import json
import shutil

from harness import NO_POOL, Scenario, command, exec_argv, host_only, machine, wait_for

PIN_AND_VALIDATE = machine.REPO / "nixos/module/pin-and-validate.sh"


def sha256(file):
    return f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"


def change_a_byte(file):
    """One that leaves the file as usable as it was."""
    content = file.read_bytes()
    old, new = (b" ", b"\t") if file.suffix == ".json" else (b"Print this help", b"print this help")
    assert old in content
    file.write_bytes(content.replace(old, new, 1))


class Pins(Scenario):
    def setUp(self):
        folder = self.folder()
        bwrap = folder / "bwrap"
        shutil.copy(shutil.which("bwrap"), bwrap)
        lists = shutil.copytree(machine.REPO / "policy/seccomp", folder / "seccomp")
        self.daemon = self.new_supervisor(config={"bwrap": bwrap, "seccompDir": lists, **NO_POOL})
        self.assets = {
            "bwrap": bwrap,
            "manifest": self.daemon.manifest_file,
            "seccompBase": lists / "base-allowlist.json",
            "seccompExecArgv": lists / "exec-argv-allowlist.json",
            "seccompBrowserAction": lists / "browser-action-allowlist.json",
        }
        settings = shutil.move(self.daemon.config_file, folder / "settings.toml")
        pins = [f"{name}={file}" for name, file in self.assets.items()]
        command(
            "bash", PIN_AND_VALIDATE, machine.binary(), settings, self.daemon.config_file, *pins
        )

    def assert_no_go(self, *names):
        health = self.daemon.health()
        self.assertEqual(health["status"], "NO_GO")
        failed = [check for check in health["checks"] if not check["ok"]]
        for name in names:
            self.assertTrue([check for check in failed if name in check["detail"]], failed)
        self.assert_refused(self.daemon.post(exec_argv(["true"])), 503, "host_not_ready")

    @host_only
    def test_health_shows_every_hash(self):
        health = self.daemon.start().health()
        result = self.daemon.run(exec_argv(["true"]))
        self.assert_ok(result, bwrapHash=sha256(self.assets["bwrap"]))
        embedded = [result["sandboxInitHash"], result["capabilityShellHash"]]
        for digest in [*map(sha256, self.assets.values()), *embedded]:
            self.assertIn(digest, json.dumps(health))

    @host_only
    def test_a_changed_byte_is_no_go(self):
        for file in self.assets.values():
            with self.subTest(file.name):
                original = file.read_bytes()
                change_a_byte(file)
                try:
                    self.daemon.start()
                    self.assert_no_go(file.name)
                finally:
                    self.daemon.stop()
                    file.write_bytes(original)

    @host_only
    def test_a_missing_file_is_no_go(self):
        for name in ("bwrap", "seccompBase", "manifest"):
            file = self.assets[name]
            with self.subTest(file.name):
                aside = file.rename(file.with_name("aside"))
                try:
                    self.daemon.start()
                    self.assert_no_go(file.name)
                finally:
                    self.daemon.stop()
                    aside.rename(file)

    @host_only
    def test_another_embedded_program_than_the_pinned_one_is_no_go(self):
        with self.daemon.config_file.open("a") as config:
            config.write(f'capabilityShell = "sha256:{"0" * 64}"\n')
        self.daemon.start()
        self.assert_no_go("capabilityShell")

    def test_a_change_under_the_daemon_is_no_go_at_once_and_after_a_restart(self):
        self.assert_ok(self.daemon.start().run(exec_argv(["true"])))
        changed = [self.assets["bwrap"], self.assets["seccompExecArgv"]]
        for file in changed:
            replacement = shutil.copy(file, file.with_stem("replacement"))
            change_a_byte(replacement)
            replacement.rename(file)
        self.assert_no_go(*(file.name for file in changed))
        self.daemon.start()
        self.assert_no_go(*(file.name for file in changed))

    @host_only
    def test_each_change_of_readiness_is_logged_once(self):
        self.assert_ok(self.daemon.start().run(exec_argv(["true"])))
        file = self.assets["seccompExecArgv"]
        original = file.read_bytes()
        change_a_byte(file)
        self.assert_no_go(file.name)
        file.write_bytes(original)
        wait_for(lambda: self.daemon.post(exec_argv(["true"])).status == 200, "it to serve", 20)
        log = self.daemon.log()
        self.assertEqual((log.count("NO_GO: seccomp"), log.count("GO again")), (1, 1), log)
