"""A mistake in the configuration or the manifest is named by line and key, and nothing serves."""

import json

from harness import Scenario, cli, exec_argv, host_only, wait_for


def line_of(text, needle):
    return text[: text.index(needle)].count("\n") + 1


@host_only
class Mistakes(Scenario):
    def assert_named(self, supervisor, file, line, key):
        validated = cli("validate", "--config", supervisor.config_file)
        self.assertNotEqual(validated.returncode, 0)
        self.assertNotEqual(supervisor.launch().wait(), 0)
        self.assertFalse(supervisor.socket.exists())
        for said in (validated.stdout + validated.stderr, supervisor.log()):
            self.assertIn(file.name, said)
            self.assertIn(key, said)
            self.assertRegex(said, rf"line {line}\b")

    def test_in_the_configuration(self):
        for key, needle, config in [
            ("sockett", "sockett", {"sockett": "/tmp/s"}),
            ("development", "development", {"development": True}),
            ("root", "root =", {"root": "relative"}),
            ("pool.max", "max =", {"pool": {"max": "many"}}),
            ("admission.maxConcurrent", "maxConc", {"admission": {"maxConcurrent": 0}}),
            ("pins.bwrap", "bwrap =", {"pins": {"bwrap": "abc"}}),
        ]:
            with self.subTest(key):
                supervisor = self.new_supervisor(config=config)
                file = supervisor.config_file
                self.assert_named(supervisor, file, line_of(file.read_text(), needle), key)

    def test_in_the_manifest(self):
        for key, needle, profile in [
            ("limits.pidMax", "pidMax", {"limits": {"pidMax": 3}}),
            ("limits.memoryMaxBytes", "99999999", {"limits": {"memoryMaxBytes": 99999999}}),
            ("limits.cpuMax", "max 100000", {"limits": {"cpuMax": "max 100000"}}),
            ("runtime", '"absent"', {"runtime": "absent"}),
        ]:
            with self.subTest(key):
                supervisor = self.new_supervisor(profiles={"mine": profile})
                file = supervisor.manifest_file
                line = line_of(file.read_text(), needle)
                self.assert_named(supervisor, file, line, f"profiles.mine.{key}")

    def test_a_file_that_does_not_parse(self):
        supervisor = self.new_supervisor()
        supervisor.manifest_file.write_text('{\n"schemaVersion": 1,\n"operations": {,}\n}')
        self.assert_named(supervisor, supervisor.manifest_file, 3, "operations")
        supervisor.config_file.write_text("\nroot = /unquoted\n")
        self.assert_named(supervisor, supervisor.config_file, 2, "root")

    def test_a_forbidden_mount_is_refused_directly_and_through_a_symlink(self):
        link = self.folder() / "link"
        link.symlink_to("/etc")
        for source in ("/etc", "/home", "/run", str(link)):
            with self.subTest(source):
                runtime = {"mounts": [{"source": source, "target": "/opt/data"}]}
                changes = {"manifest": {"runtimes": {"bad": runtime}}}
                supervisor = self.new_supervisor(**changes, profiles={"bad": {"runtime": "bad"}})
                validated = cli("validate", "--config", supervisor.config_file)
                self.assertNotEqual(validated.returncode, 0)
                self.assertIn("runtimes.bad.mounts[0]", validated.stdout + validated.stderr)


@host_only
class Reading(Scenario):
    def test_a_root_of_a_later_format_is_neither_served_nor_given_a_new_key(self):
        supervisor = self.start_supervisor()
        supervisor.stop()
        (supervisor.root / "format").write_text("sandbox-supervisor root 2\n")
        key = (supervisor.root / "development.key").read_bytes()
        self.assertNotEqual(supervisor.launch().wait(), 0)
        rotated = cli("key", "rotate", "--config", supervisor.config_file, "--development")
        self.assertNotEqual(rotated.returncode, 0)
        for said in (supervisor.log(), rotated.stderr):
            self.assertIn('has the format "sandbox-supervisor root 2"', said)
        self.assertEqual((supervisor.root / "development.key").read_bytes(), key)

    def test_a_bom_and_crlf_change_nothing(self):
        supervisor = self.new_supervisor()
        for file in (supervisor.config_file, supervisor.manifest_file):
            file.write_bytes(("\ufeff" + file.read_text() + "\n\n").replace("\n", "\r\n").encode())
        self.assertEqual(cli("validate", "--config", supervisor.config_file).returncode, 0)
        saved, clean = (s.run(exec_argv(["true"])) for s in (supervisor.start(), self.supervisor))
        self.assert_ok(saved, operationManifestHash=clean["operationManifestHash"])

    def test_a_flag_overrides_a_variable_which_overrides_the_file(self):
        supervisor = self.new_supervisor()
        by_file = supervisor.socket
        by_variable, by_flag = by_file.with_name("variable"), by_file.with_name("flag")
        env = {"HUMANWORK_SANDBOX_SUPERVISOR_SOCK": str(by_variable)}
        for options, expected in [((), by_variable), (("--socket", by_flag), by_flag)]:
            supervisor.options = options
            supervisor.launch(env)
            wait_for(expected.exists, f"the socket {expected}")
            self.assertFalse(by_file.exists())

    def test_without_a_manifest_the_built_in_one_serves(self):
        supervisor = self.start_supervisor(config={"manifest": None})
        view = supervisor.get("/v1/sandbox/manifest").expect(200).json
        self.assertIn("/usr/bin/true", view["profiles"]["default"]["executables"])
        self.assertNotIn("roomy", json.dumps(view["manifest"]))
        self.assert_ok(supervisor.run(exec_argv(["true"])))
