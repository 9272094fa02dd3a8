"""Audit, cutover and smoke, as far as they need no production host."""

import json
import shutil

from harness import Scenario, bash, cli, host_only, machine, needs, run_path
from harness.signing_worker import ASSETS, digest
from harness.site import Site, build_id

FIXTURES = {
    "none-backend": ("config.toml", 'sandboxBackend = "none"'),
    "development-backend": ("a.service", "ExecStart=sandbox-supervisor serve --development"),
    "sandbox-off": ("runbook.md", "In an outage, set `sandbox=off`."),
    "degraded-success": ("values.yaml", "allowDegraded: true"),
    "direct-shell": ("run.rs", 'Command::new("sh").arg(code).status()'),
    "bare-bwrap": ("run.sh", "bwrap --unshare-all true"),
    "broad-bind": ("pod.yaml", "hostPath: {path: /var/run/docker.sock}"),
    "environment-passthrough": ("run.py", "subprocess.run(argv, env=os.environ)"),
    "run-json-in-worker": ("worker.service", "ExecStart=sandbox-supervisor --run-json"),
}


@host_only
class Audit(Scenario):
    def test_each_pattern_fails_however_the_file_was_saved(self):
        for rule, (name, line) in FIXTURES.items():
            with self.subTest(rule):
                folder = self.folder()
                for encoding in ("utf-8", "utf-8-sig", "utf-16"):
                    path = folder / f"{encoding} {name}"
                    path.write_bytes(f"\r\n{line}\r\n".encode(encoding))
                done = cli("audit", "--json", folder)
                found = [(f["rule"], f["line"]) for f in json.loads(done.stdout)["findings"]]
                self.assertEqual((done.returncode, found), (1, [(rule, 2)] * 3))

    def test_an_exemption_is_narrow_shown_and_needs_a_reason(self):
        folder, listing = self.folder(), self.folder() / "exemptions.json"
        (folder / "a.md").write_text("Never set sandbox=off.\n")

        def audit(**changes):
            entry = {"rule": "sandbox-off", "path": "a.md", "reason": "It forbids it", **changes}
            listing.write_text(json.dumps({"schemaVersion": 1, "exemptions": [entry]}))
            return cli("audit", "--exemptions", listing, folder)

        done = audit(contains="Never")
        self.assertEqual(done.returncode, 0)
        self.assertIn("a.md:1: exempt from sandbox-off: It forbids it", done.stdout)
        for changes in ({"contains": "Always"}, {"path": "b.md"}, {"rule": "broad-bind"}):
            self.assertIn("audit FAILED", audit(**changes).stdout)
        self.assertIn("needs a reason", audit(reason=" ").stderr)

    def test_auditing_nothing_is_no_pass(self):
        for path, cause in [(self.folder(), "no text file"), (self.folder() / "no", "No such")]:
            done = cli("audit", path)
            self.assertEqual(done.returncode, 1)
            self.assertIn(cause, done.stderr)


@host_only
@needs("openssl")
class Cutover(Scenario):
    def setUp(self):
        self.site = Site(self)
        self.worker = self.site.start_signing_worker()
        self.gateway = self.site.start_gateway(self.worker.url)

    def assert_closed(self, says):
        before = len(self.worker.dispatched)
        error = self.assert_refused(self.gateway.post(bash("true")), 503, "cutover_missing")
        self.assertIn(says, error["message"])
        self.assertEqual(len(self.worker.dispatched), before)
        self.assertEqual(self.gateway.get("/ready").status, 503)

    def test_taking_away_any_one_gate_keeps_the_gateway_closed(self):
        self.assert_closed("approval (not recorded), ci (not recorded), pins (not recorded), smoke")
        self.assert_refused(self.gateway.artifact("PUT", "r", "a", b"x"), 503, "cutover_missing")
        self.assert_refused(self.gateway.get(f"{run_path('r')}/events"), 503, "cutover_missing")
        self.site.configure(pins={"bwrap": ASSETS["bwrap"], "manifest": digest(b"manifest")})
        requirements = self.site.requirement_commands() | {"pins": ["pins"]}
        for absent in requirements:
            with self.subTest(absent):
                shutil.rmtree(self.site.control / "builds", ignore_errors=True)
                for name in requirements.keys() - {absent}:
                    self.site.must("cutover", *requirements[name])
                done = self.site.cli("cutover")
                self.assertEqual(done.returncode, 1)
                self.assertIn(f"missing: {absent} (not recorded)\n", done.stderr)
                self.assert_closed(f"missing: {absent} (not recorded)")
        self.site.must("cutover", *requirements[absent])
        self.assert_closed("every requirement holds, so run `cutover`")
        self.site.must("cutover")
        self.assert_ok(self.gateway.run(bash("true")))
        self.assertEqual(self.gateway.get("/ready").status, 200)

    def test_a_record_that_lacks_a_gate_opens_nothing(self):
        self.site.cut_over()
        (path,) = (self.site.control / "records").iterdir()
        whole = json.loads(path.read_text())
        for index in range(6):
            path.unlink()
            requirements = whole["gates"][:index] + whole["gates"][index + 1 :]
            self.site.file(json.dumps(whole | {"gates": requirements})).rename(path)
            self.assert_closed("no cutover record")

    def test_a_failure_a_missing_approver_and_another_manifest_count_as_missing(self):
        for args in self.site.requirement_commands().values():
            self.site.must("cutover", *args)
        self.site.must("cutover", "ci", "--failed", "test-run")
        self.site.configure(gateway={"approvers": ["test-approver", "second"]})
        self.assertIn("does not name", self.site.cli("cutover", "approve", "--by", "x").stderr)
        other = machine.base_manifest()
        self.assertIn(
            "approval (none by second), ci (failed), smoke (ran under another manifest)",
            self.site.cli("cutover", "--manifest", other).stderr,
        )

    def test_an_earlier_pass_does_not_stand_in_for_a_check_that_did_not_run(self):
        self.site.cut_over()
        self.site.assets["bwrap"] = digest(b"newer")
        requirements = self.site.requirement_commands()
        for name in ("smoke", "pins"):
            self.site.must("cutover", *requirements[name])
        self.assertIn("missing: selftest (not recorded)\n", self.site.cli("cutover").stderr)
        self.site.must("cutover", *requirements["selftest"])
        done = self.site.cli("cutover", "check", "--worker", self.worker.url, self.folder())
        self.assertEqual(done.returncode, 1)
        self.assertIn("selftest (not recorded), audit (not recorded)", done.stderr)
        self.assertEqual(len(list((self.site.control / "records").iterdir())), 1)

    def test_reports_that_prove_nothing_are_not_recorded(self):
        requirements = self.site.requirement_commands()
        for name, changes, cause in [
            ("smoke", {"trustedKeys": False}, "the worker's word"),
            ("selftest", {"development": True}, "development mode"),
        ]:
            report = self.site.file(
                json.dumps(json.loads(requirements[name][2].read_text()) | changes)
            )
            self.assertIn(cause, self.site.cli("cutover", "record", name, report).stderr)
        mixed_up = self.site.cli("cutover", "record", "selftest", requirements["audit"][2])
        self.assertIn("not what `selftest --json` prints", mixed_up.stderr)
        self.assertFalse((self.site.control / "builds").exists())

    def test_an_upgrade_and_a_rollback_need_no_outage_and_a_revoke_closes(self):
        newer = digest(b"the next build")
        self.site.cut_over()
        self.site.cut_over(newer)
        for build in (build_id(), newer, build_id()):
            self.worker.build = build
            self.assert_ok(self.gateway.run(bash("true")), supervisorBuildId=build)
        self.site.must("cutover", "status")
        self.site.must("cutover", "revoke")
        self.assert_closed("missing: approval (not recorded)")
        self.assertEqual(self.site.cli("cutover", "status").returncode, 1)

    def test_a_development_gateway_listens_on_loopback_only(self):
        done = self.site.cli("gateway", "--development", "--listen", "0.0.0.0:0")
        self.assertEqual(done.returncode, 1)
        self.assertIn("loopback only", done.stderr)


@host_only
class DevelopmentHost(Scenario):
    def test_smoke_is_no_go_and_its_report_opens_nothing(self):
        site = Site(self, self.supervisor.manifest)
        worker = site.start_worker(self.supervisor)
        done = site.cli("smoke", "--worker", worker.url)
        self.assertEqual((done.returncode, done.stdout.splitlines()[-1]), (1, "NO_GO"))
        self.assertIn("the host is NO_GO", done.stdout)
        done = site.cli("cutover", "check", "--worker", worker.url, site.config_file)
        self.assertEqual(done.returncode, 1)
        self.assertIn("smoke (failed)", done.stderr)

    def test_a_production_gateway_sends_nothing_to_other_assets_and_refuses_its_results(self):
        site = Site(self, self.supervisor.manifest)
        gateway = site.start_gateway(site.start_worker(self.supervisor).url)
        real = self.supervisor.health()["assets"]
        for name in ("bwrap", "manifest", "seccompBase"):
            self.assertIn(name, real)
            site.assets = real | {name: digest(b"other")}
            site.cut_over()
            error = self.assert_refused(gateway.post(sent := bash("true")), 503, "cutover_missing")
            self.assertIn("the host's build", error["message"])
            self.assertIsNone(self.supervisor.state(sent))
        site.assets = real
        site.cut_over()
        error = self.assert_refused(gateway.post(sent), 502, "bad_evidence")
        self.assertIn("development", error["message"])
