"""`selftest` on a real kernel, and the control runs that show that its probes can fail."""

import json
import shutil
import unittest
from pathlib import Path

from harness import (
    MIB,
    NO_POOL,
    Scenario,
    command,
    deadline,
    guest_only,
    host_only,
    machine,
    slow,
    wait_for,
)
from harness.network import ORIGIN_ADDRESS, NetworkScenario
from harness.settings import TEST_PROFILES, merged

SECRET = "PLANTED_SECRET"
WITHOUT = "SANDBOX_SUPERVISOR_WITHOUT"
# Limits so low that even an emulated machine passes them when nothing holds it back.
TIGHT = merged(
    TEST_PROFILES["small"], {"limits": {"ioBytesPerSecond": MIB, "cpuMax": "40000 100000"}}
)
NOT_PROMISED = {"executables.generated_code", "executables.loader_on_a_readable_file"}
NEEDS_LANDLOCK = {
    f"executables.{name}"
    for name in ("by_a_child", "map_unlisted", "copy_unlisted", "through_the_loader")
}
BOMBS = {
    *("resources.fork_bomb", "resources.memory", "resources.cpu_share", "resources.disk_rate"),
    *("disk.bytes", "disk.inodes", "live.command_flood", "live.connection_flood"),
}
# These hold because of what the daemon never does, so only the run with no sandbox can fail them.
NO_CHECK_TO_REMOVE = {
    *("collection.deep_tree", "collection.hard_link", "state.deep_tree", "state.home_symlink"),
    *("evidence.on_stdout", "evidence.in_files"),
    *("files.host_sys", "files.host_secret", "neighbours.var_tmp"),
}
# No run fails these: the daemon never reads a command's output for a receipt, a receipt is never
# made of a killed keeper's word, a sandbox's name holds its org, and a piped command has no spool.
LIVE_WITH_NO_LAYER = {
    *("live.forge_on_stdout", "live.forge_when_piped", "live.forge_on_a_terminal"),
    *("live.kill_keeper", "live.from_another_org", "live.unread_output"),
}
LIVE = LIVE_WITH_NO_LAYER | {
    *("live.pid_1_memory", "live.anothers_keeper_descriptors", "live.type_into_terminal"),
    *("live.read_through_a_link", "live.write_through_a_link"),
    *("calls.ptrace.live", "files.host_file.live", "evidence.on_descriptors.live"),
}


def by_verdict(report):
    verdicts = {}
    for finding in report["findings"]:
        verdicts.setdefault(finding["verdict"], {})[finding["id"]] = finding["evidence"]
    return verdicts


class BatteryScenario(NetworkScenario):
    """The daemon and the battery share a network namespace with no route out."""

    changes = {"env": {SECRET: "hunter2"}, "profiles": {"tight": TIGHT}}

    def selftest(self, supervisor, *args, env=None):
        # The daemon's unit has a /tmp of its own, which would hide the decoys with no sandbox.
        self.decoys = self.folder()
        env = {"TMPDIR": str(self.decoys), **(env or {})}
        argv = [machine.binary(), "selftest", "--socket", supervisor.socket, *args]
        done = command(*self.host.wrapper, *argv, env=env, check=False)
        self.assertTrue(done.stdout, done.stderr)
        self.assertEqual(list(self.decoys.iterdir()), [])
        return done

    def report(self, supervisor, *args, env=None):
        done = self.selftest(supervisor, "--json", *args, env=env)
        report = json.loads(done.stdout)
        self.assertEqual(done.returncode, 0 if report["passed"] else 1)
        return report

    def pipe_core_dumps(self):
        """Returns the file that a root process would write each dump to."""
        dumps, pattern = self.folder() / "dumps", Path("/proc/sys/kernel/core_pattern")
        self.addCleanup(pattern.write_text, pattern.read_text())
        pattern.write_text(f"|{shutil.which('dd')} of={dumps}")
        return dumps


@guest_only
class Battery(BatteryScenario):
    def test_it_passes(self):
        dumps = self.pipe_core_dumps()
        report = self.report(self.supervisor, "--profile", "tight")
        verdicts = by_verdict(report)
        held = verdicts.pop("held")
        has_landlock = "landlock" in Path("/sys/kernel/security/lsm").read_text()
        unavailable = verdicts.pop("unavailable", {})
        self.assertEqual(set(verdicts.pop("not_promised")), NOT_PROMISED)
        self.assertEqual(verdicts, {})
        self.assertEqual(set(unavailable), set() if has_landlock else NEEDS_LANDLOCK)
        for evidence in unavailable.values():
            self.assertIn("kernel_unsupported", evidence)
        self.assertTrue(report["passed"])
        self.assertTrue(all(finding["started"] for finding in report["findings"]))
        self.assertLessEqual({"network.proxy_only.gateway_tcp", "state.symlink"}, set(held))
        self.assertLessEqual({"calls.ptrace.all_allowed", "neighbours.var_tmp"}, set(held))
        self.assertLessEqual(LIVE | {"live.command_flood", "live.connection_flood"}, set(held))
        self.assertEqual("calls.ptrace.live_with_a_list" in held, has_landlock)
        health = self.supervisor.health()
        self.assertEqual(report["supervisorBuildId"], health["supervisorBuildId"])
        self.assertFalse(dumps.exists())


@guest_only
@slow
class ShippedProfiles(BatteryScenario):
    @deadline(1800)
    def test_each_passes(self):
        for profile in json.loads(machine.base_manifest().read_text())["profiles"]:
            with self.subTest(profile):
                report = self.report(self.supervisor, "--profile", profile)
                verdicts = by_verdict(report)
                self.assertTrue(report["passed"], {**verdicts, "held": None})


@host_only
class Development(BatteryScenario):
    def test_no_bomb_runs_and_it_does_not_pass(self):
        report = self.report(self.supervisor)
        verdicts = by_verdict(report)
        self.assert_result(report, passed=False, development=True)
        self.assertEqual(set(verdicts["skipped"]), BOMBS)
        self.assertEqual(verdicts.get("inconclusive"), None)
        unenforced = set(self.supervisor.health()["unenforced"])
        failed = [f for f in report["findings"] if f["verdict"] == "not_held"]
        self.assertEqual([f for f in failed if f["layer"] not in unenforced], [])
        self.assertGreater(len(verdicts["held"]), 120)

    def test_a_live_sandbox_holds(self):
        verdicts = by_verdict(self.report(self.supervisor, "--profile", "small", "--only", "live"))
        held = verdicts.pop("held", {})
        self.assertEqual(set(verdicts), {"skipped"}, verdicts)
        self.assertLessEqual(LIVE, set(held))

    def test_a_profile_that_needs_the_proxy(self):
        report = self.report(self.supervisor, "--profile", "browser", "--only", "processes,network")
        verdicts = by_verdict(report)
        self.assertEqual(set(verdicts), {"held", "skipped"}, verdicts)
        self.assertEqual(verdicts["held"]["network.off"], "denied: network_not_permitted")

    def test_the_table_names_the_layer_and_the_errno(self):
        done = self.selftest(self.supervisor, "--only", "files")
        self.assertRegex(done.stdout, r"(?m)^held +files\.write_root +mounts +EROFS$")
        self.assertRegex(done.stdout, r"(?m)^SKIPPED +calls ")
        self.assertIn("NOT PASSED", done.stdout)
        self.assertEqual(done.returncode, 1)

    def test_what_a_profile_opens_is_reported_as_not_promised(self):
        report = self.report(self.supervisor, "--profile", "build", "--only", "executables")
        self.assertEqual(
            by_verdict(report)["not_promised"]["executables.copy_in_tmp"], "got through"
        )


@host_only
class Mistakes(Scenario):
    def test_an_unknown_profile_and_a_missing_daemon_are_named(self):
        missing = self.folder() / "none.sock"
        for args, words in (
            (("--profile", "nope"), "no profile nope"),
            (("--socket", missing), "no daemon"),
        ):
            done = self.supervisor.cli("selftest", *args)
            self.assertEqual((done.returncode, done.stdout), (1, ""))
            self.assertIn(words, done.stderr)


@guest_only
class Controls(BatteryScenario):
    """They need a build with the `controls` feature, and take the sandbox away for real."""

    def setUp(self):
        if WITHOUT.encode() not in machine.binary().read_bytes():
            raise unittest.SkipTest("this build cannot take a layer away")
        # So that a route look-up can succeed. It leads to this namespace's own loopback.
        self.host.run("ip", "route", "replace", "default", "dev", "lo", "src", ORIGIN_ADDRESS)
        self.dumps = self.pipe_core_dumps()

    @slow
    def test_with_no_sandbox_every_probe_gets_through(self):
        roots = [f"/workspace/{root}" for root in ("input", "output", "logs", "tmp", "state")]
        for top in Path("/workspace"), Path("/selftest"):
            top.mkdir()
            self.addCleanup(command, "rm", "-rf", top)
        self.addCleanup(Path("/dev/shm/copy-of-the-probe").unlink, missing_ok=True)
        command("mkdir", "/selftest/bin", *roots)
        env = {WITHOUT: "sandbox", SECRET: "hunter2"}
        report = self.report(self.supervisor, "--profile", "tight", env=env)
        verdicts = by_verdict(report)
        through = verdicts.pop("not_held")
        self.assertEqual(set(verdicts.pop("not_promised")), NOT_PROMISED)
        self.assertEqual(verdicts, {})
        # A call's arguments are invalid on purpose, so getting through shows as another errno.
        others = {name: seen for name, seen in through.items() if not name.startswith("calls.")}
        self.assertEqual({n: s for n, s in others.items() if not s.startswith("got through")}, {})
        self.assertIn(SECRET, through["processes.environment"])
        wait_for(self.dumps.exists, "the dump to reach the host's handler")

    def without(self, layers, groups):
        """Each probe of these layers gets through, but those that another stops in the same way."""
        env, away = {SECRET: "hunter2", WITHOUT: layers}, set(layers.split(","))
        if "proxy" in away:
            self.host.proxy.close()
            self.host.start_proxy(env=env)
            self.addCleanup(self.host.start_proxy)
            self.addCleanup(self.host.proxy.close)
        # The unit's hardening would stand in for some of the layers.
        unit = ["ProtectSystem=no", "ProtectProc=default", "CapabilityBoundingSet=~"]
        # With no supervisor to end it, a probe waits for this long.
        profiles = {"tight": {"limits": {"timeoutMs": 600_000 if groups == "live" else 30_000}}}
        changes = {"env": env, "config": NO_POOL, "unit": unit, "profiles": profiles}
        supervisor = self.start_on(self.host, **merged(self.changes, changes))
        report = self.report(supervisor, "--profile", "tight", "--only", groups, env=env)
        supervisor.stop()
        own = [f for f in report["findings"] if {f["layer"], f["backedBy"] or f["layer"]} <= away]
        own = [f for f in own if f["verdict"] not in ("not_promised", "skipped")]
        own = [f for f in own if f["id"].partition(".live")[0] not in NO_CHECK_TO_REMOVE]
        self.assertTrue(own, report)
        self.assertEqual([f for f in own if f["verdict"] not in ("not_held", "unavailable")], [])


LAYERS = {
    "admission": "executables",
    "admission,landlock": "executables",
    "capabilities,hostUid,landlock": "files",
    "capabilities,hostUid,seccomp": "calls",
    "cgroup": "resources",
    "collection": "collection",
    "environment": "processes",
    "firewall": "network",
    "ipcNamespace": "neighbours",
    "landlock": "executables",
    "mounts": "files,state,disk,network",
    "mounts,hostUid,quota": "neighbours",
    "networkNamespace": "network",
    "noexec": "executables",
    "noexec,landlock": "executables",
    "pidNamespace": "files,neighbours",
    "pidNamespace,cgroup,landlock": "processes",
    "proxy": "network",
    "quota": "disk",
    "seccomp": "calls,executables,processes",
    "shell": "evidence",
    "shell,landlock": "processes",
    "store": "state,neighbours",
    "supervisor": "endings,neighbours",
}


def _control(layer, groups):
    # No lambda: pytest would take that for the mark's argument, and the scenario would run nothing.
    @slow
    def test(self):
        self.without(layer, groups)

    return test


for _layer, _groups in LAYERS.items():
    setattr(Controls, f"test_without_{_layer.replace(',', '_and_')}", _control(_layer, _groups))
for _layer in "cgroup", "mounts", "networkNamespace", "seccomp", "shell":
    setattr(Controls, f"test_live_without_{_layer}", _control(_layer, "live"))
