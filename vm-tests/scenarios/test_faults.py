"""A failure and a SIGKILL at each step of an operation's life, and a second daemon.

The faults need the cargo feature `controls`. Each fires once, after the first dispatch.
"""

import json
import os
import signal
from pathlib import Path

from harness import (
    NO_POOL,
    Scenario,
    bash,
    command,
    deadline,
    exec_argv,
    fresh,
    guest_only,
    host_only,
    machine,
    needs_root,
    slow_in_guest,
    wait_for,
)
from harness.network import ORIGIN, NetworkScenario, online

BEFORE_GO = ["Workspace", "Quota", "Cgroup", "Spawn", "Confine", "Observe", "Inputs", "Go"]
AFTER_GO = ["Run", "Collect", "Commit", "Persist", "Index"]
CLEANUP = ["Reap", "RemoveCgroup", "RemoveWorkspace", "ReleaseQuota"]
STEPS = BEFORE_GO + AFTER_GO + CLEANUP
PRODUCTION_ONLY = {"Quota", "Cgroup", "RemoveCgroup", "ReleaseQuota"}
# With the pool on, these happen ahead of time, so the fault meets the refill and not the dispatch.
AHEAD_OF_TIME = {"Workspace", "Quota", "Cgroup", "Spawn", "Confine", "Observe"}


def steps_here(action):
    steps = [step for step in STEPS if machine.production() or step not in PRODUCTION_ONLY]
    return [step for step in steps if (step, action) != ("Index", "fail")]


def require_controls(scenario):
    if b"SANDBOX_SUPERVISOR_FAULT" not in machine.binary().read_bytes():
        scenario.skipTest("needs a build with the feature `controls`")


def marking(run):
    """Leaves files named after its id, so that it can be seen to have run."""
    name = fresh("ran")
    script = f"echo ran >../logs/{name}; echo ran; echo a >{name}.a; echo b >{name}.b"
    return bash(script, run=run, id=name, inputs=["kept"])


@deadline(1800)
class Faults(Scenario):
    def setUp(self):
        require_controls(self)

    def at_each_step(self, action, check, steps=None, **settings):
        """Each start is also the restart after the fault before it."""
        supervisor = self.new_supervisor(**settings)
        pooled = settings.get("config") != NO_POOL
        run, acknowledged = fresh("run"), {}
        for step in [*(steps or steps_here(action)), None]:
            supervisor.start({"SANDBOX_SUPERVISOR_FAULT": f"{step}:{action}"})
            if pooled:
                wait_for(lambda: len(supervisor.footprint.parked()) == 2, "the pool to fill")
            supervisor.assert_nothing_remains()
            self.assert_store_is_whole(supervisor, run, acknowledged)
            for path in ("kept", f"before-{step}"):
                acknowledged[path] = os.urandom(9)
                supervisor.upload(run, path, acknowledged[path])
            if step is None:
                self.assert_ok(supervisor.run(marking(run)))
                break
            with self.subTest(step):
                check(supervisor, step, marking(run), pooled and step in AHEAD_OF_TIME)
        supervisor.assert_nothing_remains()

    def assert_store_is_whole(self, supervisor, run, acknowledged):
        for path, content in acknowledged.items():
            self.assertEqual(supervisor.download(run, path), content)
        paths = [artifact["path"] for artifact in supervisor.artifacts(run)]
        halves = [[path[:-2] for path in paths if path.endswith(end)] for end in (".a", ".b")]
        self.assertEqual(*halves, "an operation's outputs are stored all or none")
        for name in halves[0]:
            self.assertEqual(supervisor.download(run, f"{name}.b"), b"b\n")
        root = supervisor.footprint.visible_root
        store = next(filter(Path.exists, [root / "runs/.store", root / "store"]))
        self.assertEqual(os.listdir(store / "staging"), [])
        self.assertEqual(len(os.listdir(store / "blobs")), len(paths))

    def check_failure(self, supervisor, step, request, ahead_of_time):
        result = supervisor.run(request)
        if ahead_of_time and result["status"] == "ok":
            wait_for(lambda: "injected fault" in supervisor.log(), "the refill to fail")
        elif step in CLEANUP:
            self.assert_result(result, status="error", reason="cleanup_failed")
            flags = result["cleanup"] | {"cgroupKilled": True}
            self.assertIn(False, flags.values())
            self.assert_ok(supervisor.run(exec_argv(["true"])))
            return
        else:
            self.assert_result(result, status="error")
            listed = supervisor.artifacts(request["runId"])
            self.assertEqual(result["artifacts"], [a for a in listed if request["id"] in a["path"]])
            self.assertNotIn(f"{request['id']}.a", [entry["path"] for entry in listed])
            self.assert_cleaned_up(result)
            self.assertTrue(result["message"])
            if step in BEFORE_GO:
                self.assert_result(result, reason="sandbox_setup_failed", startedAt=None)
                self.assertFalse(result["stdout"] or result["artifacts"])
        self.assert_ok(supervisor.run(exec_argv(["true"])))
        supervisor.assert_nothing_remains()

    def check_kill(self, supervisor, step, request, ahead_of_time):
        # An image is a private mount, which goes with the daemon.
        folders = [supervisor.footprint.visible_root / name for name in ("runs", "parked")]
        folders = [os.open(folder, os.O_RDONLY) for folder in folders if folder.exists()]
        try:
            answer = supervisor.submit(request, until=None)
            self.assertEqual(supervisor.daemon.wait(), -signal.SIGKILL)
            wait_for(lambda: not supervisor.footprint.processes(), "every sandbox to die")
            walks = (entry for folder in folders for entry in os.fwalk(dir_fd=folder))
            ran = any(request["id"] in files for *_, files, _ in walks)
        finally:
            for folder in folders:
                os.close(folder)
        if not ahead_of_time:
            self.assertIsNotNone(answer.exception(), "an answer from a dead daemon")
            # At `Run` the payload races the daemon's death.
            if step in (*BEFORE_GO, "Collect"):
                self.assertEqual(ran, step == "Collect")
        return ran

    @guest_only
    def test_the_steps_that_the_host_lacks(self):
        self.at_each_step("fail", self.check_failure, ["Cgroup", "RemoveCgroup"], config=NO_POOL)
        self.at_each_step("kill", self.check_kill, ["Go", "ReleaseQuota"])

    @slow_in_guest
    def test_a_failure_at_each_step(self):
        self.at_each_step("fail", self.check_failure)

    @slow_in_guest
    def test_a_sigkill_at_each_step(self):
        self.at_each_step("kill", self.check_kill)

    @slow_in_guest
    def test_a_failure_at_each_step_of_a_cold_start(self):
        self.at_each_step("fail", self.check_failure, config=NO_POOL)

    @slow_in_guest
    def test_a_sigkill_at_each_step_of_a_cold_start(self):
        self.at_each_step("kill", self.check_kill, config=NO_POOL)

    @guest_only
    @slow_in_guest
    def test_a_sigkill_at_each_step_on_the_image(self):
        self.at_each_step("kill", self.check_kill, quotas=False)

    @host_only
    def test_a_supervisor_killed_at_the_gate_never_opens_it(self):
        """bubblewrap's own gate opens on end-of-file, but not every time."""
        supervisor = self.new_supervisor()
        for _ in range(10):
            supervisor.start({"SANDBOX_SUPERVISOR_FAULT": "Go:kill"})
            supervisor.upload("run", "kept", b"")
            self.check_kill(supervisor, "Go", marking("run"), False)

    @host_only
    def test_a_payload_that_outruns_the_daemons_death_is_seen(self):
        """Its workspace has not moved yet, which is where one that ran before GO would be."""
        supervisor = self.new_supervisor()

        def is_seen():
            supervisor.start({"SANDBOX_SUPERVISOR_FAULT": "Run:kill"})
            supervisor.upload("run", "kept", b"")
            return self.check_kill(supervisor, "Run", marking("run"), False)

        wait_for(is_seen, "a payload's mark")

    @needs_root
    def test_a_uid_whose_cleanup_failed_is_not_used_again(self):
        few = {"uids": {"count": 3}, "admission": {"maxConcurrent": 1}, **NO_POOL}
        fault = {"SANDBOX_SUPERVISOR_FAULT": "RemoveWorkspace:fail"}
        supervisor = self.start_supervisor(config=few, env=fault)
        failed, *later = (supervisor.run(exec_argv(["true"])) for _ in range(5))
        self.assert_result(failed, reason="cleanup_failed")
        uids = {result["observed"]["hostUid"] for result in later}
        self.assertEqual(uids, set(supervisor.uids[:3]) - {failed["observed"]["hostUid"]})
        supervisor.start().assert_nothing_remains()


@slow_in_guest
class LinkFaults(NetworkScenario):
    """The two steps that only proxy-only has. The origin's count shows whether a payload ran."""

    config = NO_POOL

    def setUp(self):
        require_controls(self)
        self.host.http.connections = 0

    def start_with(self, fault):
        supervisor = self.new_supervisor(**self.host.settings(config=self.config))
        return supervisor.start({"SANDBOX_SUPERVISOR_FAULT": fault})

    def fetch(self):
        return online(exec_argv(["curl", "-fsS", f"http://{ORIGIN}/hello.txt"]))

    def assert_restart_is_clean(self, supervisor):
        supervisor.start().health()
        self.assertEqual(self.host.leftovers(), [])
        self.assert_ok(supervisor.run(self.fetch()), stdout="hello\n")
        supervisor.assert_nothing_remains()

    def test_a_failure_after_linking_runs_nothing_and_returns_the_lease(self):
        supervisor = self.start_with("Link:fail")
        result = supervisor.run(self.fetch())
        self.assert_result(result, status="error", reason="sandbox_setup_failed", startedAt=None)
        self.assert_cleaned_up(result)
        self.assertEqual((self.host.http.connections, self.host.leftovers()), (0, []))
        self.assertIn('"0 in use', json.dumps(supervisor.health()))
        self.assert_ok(supervisor.run(self.fetch()), stdout="hello\n")
        self.assert_restart_is_clean(supervisor)

    def test_a_lease_whose_link_could_not_be_removed_keeps_its_rules_and_is_not_used_again(self):
        supervisor = self.start_with("RemoveLink:fail")
        failed, later = supervisor.run(self.fetch()), supervisor.run(self.fetch())
        self.assert_result(failed, status="error", reason="cleanup_failed")
        self.assert_ok(later, stdout="hello\n")
        self.assertIn("sbx", self.host.run("nft", "list", "tables"))
        self.assertIn('"1 in use', json.dumps(supervisor.health()))
        self.assertNotEqual(failed["proxy"]["lease"], later["proxy"]["lease"])
        self.assert_restart_is_clean(supervisor)

    def test_a_sigkill_at_each_step(self):
        for step, connections in [("Link", 0), ("RemoveLink", 1)]:
            with self.subTest(step):
                self.host.http.connections = 0
                supervisor = self.start_with(f"{step}:kill")
                answer = supervisor.submit(self.fetch(), until=None)
                self.assertEqual(supervisor.daemon.wait(), -signal.SIGKILL)
                self.assertIsNotNone(answer.exception(), "an answer from a dead daemon")
                wait_for(lambda s=supervisor: not s.footprint.processes(), "every sandbox to die")
                self.assertEqual(self.host.http.connections, connections)
                self.assert_restart_is_clean(supervisor)


class LinkFaultsOfAParkedSandbox(LinkFaults):
    config = {"pool": {"min": 0}}

    def start_with(self, fault):
        supervisor = super().start_with(fault)
        # A cold start makes the pool park one of its kind. With no link, it meets no fault.
        self.assert_ok(supervisor.run(exec_argv(["true"], profile="online")))
        wait_for(lambda: supervisor.metrics()["sandbox_parked"] == 1, "the pool to fill")
        return supervisor

    def test_the_fault_meets_the_parked_sandbox(self):
        supervisor = self.start_with("RemoveLink:fail")
        self.assert_result(supervisor.run(self.fetch()), reason="cleanup_failed")
        self.assertEqual(supervisor.metrics()['sandbox_starts_total{start="warm"}'], 1)
        self.assert_restart_is_clean(supervisor)


class Accidents(Scenario):
    def hold(self, supervisor):
        """Starts an operation, and returns the function that lets it finish and checks it."""
        request = bash("echo a >out; sleep 600; cat out", allow=["sleep", "cat"])
        answer = supervisor.submit(request)
        sleep = supervisor.wait_for_program("sleep")

        def finish():
            os.kill(sleep.pid, signal.SIGTERM)
            self.assert_ok(answer.result(), stdout="a\n")
            self.assert_cleaned_up(answer.result())
            self.assert_ok(supervisor.run(exec_argv(["true"])))

        return finish

    def test_a_second_daemon_cannot_take_the_root_or_the_socket(self):
        first = self.supervisor
        finish = self.hold(first)
        for key, taken in [("root", first.root), ("socket", first.socket)]:
            with self.subTest(key):
                second = self.new_supervisor(
                    config={key: taken}, unit=[f"ReadWritePaths={first.home}"]
                )
                self.assertNotEqual(second.launch().wait(), 0)
                self.assertIn(str(taken), second.log())
        finish()

    def test_a_second_daemons_crash_and_sweep_spare_the_first(self):
        automatic_uids = {"uids": {"first": None}}
        first, second = (self.start_supervisor(config=automatic_uids) for _ in range(2))
        finish = self.hold(first)
        self.hold(second)
        uids = [daemon.wait_for_program("sleep").uid() for daemon in (first, second)]
        self.assertEqual(uids[0] != uids[1], os.geteuid() == 0)
        second.stop(signal.SIGKILL)
        self.assert_ok(second.start().run(exec_argv(["true"])))
        second.assert_nothing_remains()
        self.assertEqual(second.stop(), 0)
        finish()

    @guest_only
    def test_a_restart_sweeps_the_cgroups_that_no_service_manager_removed(self):
        top = Path("/sys/fs/cgroup", fresh("scenario"))
        top.mkdir()
        self.addCleanup(command, "find", top, "-depth", "-type", "d", "-delete")
        supervisor = self.start_supervisor(systemd=False, config=NO_POOL | {"cgroupRoot": top})
        self.hold(supervisor)
        supervisor.stop(signal.SIGKILL)
        self.assertIn("parked workspaces without a sandbox", supervisor.footprint.leftovers())
        self.assertTrue(supervisor.footprint.cgroups() and supervisor.footprint.quota_projects())
        supervisor.start().assert_nothing_remains()
        self.assert_ok(supervisor.run(exec_argv(["true"])))

    @guest_only
    def test_quota_limits_that_outlived_a_wiped_root_hold_nothing_up(self):
        supervisor = self.start_supervisor()
        wait_for(lambda: len(supervisor.footprint.quota_projects()) == 6, "the pool to fill")
        supervisor.stop(signal.SIGKILL)
        command("rm", "-rf", supervisor.root)
        self.assert_ok(supervisor.start().run(exec_argv(["true"])))
        self.assertNotIn("in use by something else", supervisor.log())
