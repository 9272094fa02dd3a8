"""One run's state in the service of another: mounted read-only, or copied."""

import errno
import signal

from harness import NO_POOL, ORG, Scenario, fresh, host_only, needs_root, python, run_path, wait_for
from harness.box import TOOL
from harness.images import in_root, layer, layers_on_disk, put_image
from harness.trees import DESCRIBE, MAKE

STATE = "/workspace/state/tree"


def copy(api, source, run, org=ORG):
    return api.request("POST", f"{run_path(run, org)}/state-copy", {"from": source})


class SharedState(Scenario):
    def filled(self, api):
        """A run with an odd tree in its state, and that tree's description."""
        run = fresh("run")
        result = api.run(python(MAKE + DESCRIBE, run=run, state=True, cwd=STATE))
        self.assert_ok(result)
        return run, result["stdout"]

    def check_copy_and_mount(self, api):
        (source, described), run = self.filled(api), fresh("run")
        copy(api, source, run).expect(200)
        change = DESCRIBE + "open('file', 'w').close()"
        self.assert_ok(api.run(python(change, run=run, state=True, cwd=STATE)), stdout=described)
        mounts = [{"state": source, "at": "/data/deep"}]
        result = api.run(python(change, mounts=mounts, cwd="/data/deep/tree"))
        self.assert_ok(result, exitCode=1, stdout=described)
        self.assertIn(f"[Errno {errno.EROFS}]", result["stderr"])
        self.assertEqual(result["extensions"]["mounts"], mounts)
        for each in (source, run):
            api.request("DELETE", run_path(each)).expect(200)
        self.assertEqual(layers_on_disk(api), [])
        api.assert_nothing_remains()

    def test_a_copy_and_a_mount_show_the_same_tree_and_leave_the_source_alone(self):
        self.check_copy_and_mount(self.start_supervisor(config=NO_POOL))

    @host_only
    @needs_root
    def test_as_an_ordinary_user(self):
        self.check_copy_and_mount(self.start_supervisor(user="nobody"))

    @host_only
    def test_a_copy_replaces_nothing_and_stays_within_its_org(self):
        api = self.supervisor
        (source, _), (taken, _) = self.filled(api), self.filled(api)
        for run in (taken, source):
            self.assert_refused(copy(api, source, run), 400, "invalid_request", "run")
        self.assert_refused(copy(api, source, fresh("run"), "other"), 404, "not_found")
        result = api.run(in_root(TOOL, org="other", mounts=[{"state": source, "at": "/data"}]))
        self.assert_result(result, status="denied", reason="artifact_not_found")

    @host_only
    def test_a_mount_covers_nothing_of_the_sandboxs_own(self):
        source, _ = self.filled(self.supervisor)
        for at in ("/.sandbox", "/proc/sys", "/usr/bin", "/bin", "/workspace", "/tmp"):
            result = self.supervisor.run(in_root(TOOL, mounts=[{"state": source, "at": at}]))
            self.assert_result(result, reason="handler_failed", startedAt=None)
            self.assertIn(f"cannot mount at {at}: ", result["message"])

    @host_only
    def test_a_mounted_state_cannot_be_deleted(self):
        api, run = self.supervisor, fresh("run")
        api.request("PUT", f"{run_path(run)}/state/file", b"shared").expect(200)
        options = {"image": put_image(api, layer()), "mounts": [{"state": run, "at": "/data"}]}
        self.run_ok(in_root(TOOL, "read", "/data/file", **options), stdout="shared")
        lines = api.stream(watching := in_root(TOOL, "watch", "/data", **options))
        next(lines)
        self.assert_refused(api.request("DELETE", run_path(run)), 409, "run_busy")
        api.cancel(watching)
        list(lines)
        api.request("DELETE", run_path(run)).expect(200)

    @host_only
    def test_a_copy_that_a_kill_cuts_short_can_be_made_again(self):
        api = self.new_supervisor().start({"SANDBOX_SUPERVISOR_FAULT": "Draft:kill"})
        (source, described), run = self.filled(api), fresh("run")
        self.assertRaises(OSError, copy, api, source, run)
        self.assertEqual(api.daemon.wait(), -signal.SIGKILL)
        wait_for(lambda: not api.listening() and not api.footprint.processes(), "all to die")
        self.assertEqual(layers_on_disk(api.start()), [])
        copy(api, source, run).expect(200)
        self.assert_ok(api.run(python(DESCRIBE, run=run, state=True, cwd=STATE)), stdout=described)
