"""No org takes the data disk from the others, and the daemon's image grows."""

import itertools
import os
import shutil
from contextlib import closing, suppress

from harness import (
    MIB,
    NO_POOL,
    Scenario,
    bash,
    command,
    exec_argv,
    guest_only,
    in_background,
    needs,
    run_path,
    slow,
    wait_for,
)
from harness.settings import merged, to_toml

DISK_BYTES = 1024 * MIB
FAST = {"limits": {"ioBytesPerSecond": 1024 * MIB, "ioOpsPerSecond": 100_000}}


def allocate(path, mib, then="", **fields):
    script = f"fallocate -l {mib}M {path} {then}"
    return bash(script, allow=["fallocate", "sleep"], **fields)


def write_big(mib, **fields):
    """Space that was only reserved would be stored as a hole."""
    return bash(f"head -c {mib}M /dev/zero >big; echo x >small", allow=["head"], **fields)


def offer_upload(supervisor, mib):
    """The status for an upload that is announced and never sent."""
    headers = {"Content-Length": str(mib * MIB), "Expect": "100-continue"}
    route = run_path("run", "greedy") + "/artifacts/a"
    with closing(supervisor.send("PUT", route, None, headers)) as connection:
        return connection.getresponse().status


def room_check(supervisor):
    return next(check for check in supervisor.health()["checks"] if check["name"] == "diskRoom")


def space(supervisor):
    found = os.statvfs(supervisor.footprint.visible_root / "runs")
    return found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize


def fill_states(supervisor, org, mib):
    """Stores states until one is refused. Returns how many fitted, and the refusal."""
    for count in itertools.count():
        result = supervisor.run(allocate("../state/f", mib, org=org, state=True))
        if (result["status"], result["exitCode"]) != ("ok", 0):
            return count, result
    raise AssertionError("unreachable")


class Base(Scenario):
    def start(self, **config):
        config = {"disk": {"imageBytes": DISK_BYTES}, **config}
        return self.start_supervisor(quotas=False, config=config, profiles={"default": FAST})

    def assert_others_are_served(self, supervisor):
        supervisor.upload("run", "file", bytes(MIB), "other")
        write = allocate("../state/f", 16, "&& echo x >out", org="other", state=True)
        self.assert_ok(supervisor.run(write), limitsHit=[])
        self.assertEqual(supervisor.health()["status"], "GO")

    def hold(self, supervisor, dispatches):
        """Starts programs that wait for `release`, and returns their results to come."""
        calls = [in_background(supervisor.run, sent) for sent in dispatches]
        wait_for(lambda: len(self.sleepers(supervisor)) == len(calls), "all to run at once", 280)
        return calls

    def sleepers(self, supervisor):
        return [process for process in supervisor.footprint.processes() if process.name == "sleep"]

    def release(self, supervisor):
        for process in self.sleepers(supervisor):
            os.kill(process.pid, 15)


@guest_only
@needs("fallocate")
class Shares(Base):
    def test_one_org_gets_a_good_part_and_no_more(self):
        supervisor = self.start()
        self.assertIsNone(room_check(supervisor)["fix"])
        count, refused = fill_states(supervisor, "greedy", 120)
        self.assertEqual(count, 4)
        self.assert_result(refused, status="error", reason="store_full")
        self.assertIn("sandbox-supervisor runs", refused["message"])
        output = supervisor.run(write_big(60, org="greedy"))
        self.assert_result(output, reason="store_full")
        self.assertEqual([file["path"] for file in output["artifacts"]], ["small"])
        self.assertEqual(offer_upload(supervisor, 100), 507)
        self.assertIn("greedy", room_check(supervisor)["detail"])
        self.assertEqual(supervisor.metrics()["sandbox_disk_low"], 1)
        self.assert_others_are_served(supervisor)

    @slow
    def test_deleted_inputs_count_while_an_operation_has_them(self):
        supervisor, calls = self.start(disk={"imageBytes": 320 * MIB}), []
        for run in "ab":
            self.assert_ok(supervisor.run(write_big(50, org="greedy", run=run)))
            sent = exec_argv(["sleep", "600"], org="greedy", run=run, inputs=["big"])
            calls.append(in_background(supervisor.run, sent))
            wait_for(lambda: len(self.sleepers(supervisor)) == len(calls), "it to run")
            supervisor.artifact("DELETE", run, "big", org="greedy").expect(200)
        self.assertEqual(offer_upload(supervisor, 35), 507)
        self.release(supervisor)
        for call in calls:
            call.result()
        self.assert_ok(supervisor.run(write_big(50, org="greedy")))

    def test_states_that_grow_at_the_same_moment(self):
        supervisor = self.start()
        script = "sleep 600; fallocate -l 200M ../state/f"
        growers = [
            bash(script, allow=["sleep", "fallocate"], org="greedy", state=True) for _ in range(6)
        ]
        calls = self.hold(supervisor, growers)
        self.release(supervisor)
        self.assertEqual({call.result()["reason"] for call in calls}, {None, "store_full"})
        size, free = space(supervisor)
        self.assertGreater(free, size // 3)
        self.assert_others_are_served(supervisor)

    def test_workspaces_that_fill_at_the_same_moment(self):
        supervisor = self.start()
        script = "sleep 600; fallocate -l 150M /tmp/f && read -t 600 <> <(:)"
        hogs = [bash(script, allow=["sleep", "fallocate"], org="greedy") for _ in range(7)]
        calls = self.hold(supervisor, hogs)
        self.release(supervisor)
        wait_for(lambda: sum(call.done() for call in calls) >= 3, "the excess to be ended")
        self.assert_others_are_served(supervisor)
        for sent in hogs:
            supervisor.cancel(sent)
        self.assertLessEqual(
            {"store_full", "cancelled"}, {call.result()["reason"] for call in calls}
        )
        supervisor.assert_nothing_remains()

    @slow
    def test_a_running_operation_keeps_its_room_from_another_org(self):
        supervisor = self.start()
        script = "sleep 600; fallocate -l 150M /tmp/f && read -t 600 <> <(:)"
        hogs = [bash(script, allow=["sleep", "fallocate"], org="greedy") for _ in range(6)]
        steady = bash(
            "sleep 601; fallocate -l 40M /tmp/f", allow=["sleep", "fallocate"], org="other"
        )
        *calls, victim = self.hold(supervisor, [*hogs, steady])
        self.release(supervisor)
        self.assert_ok(victim.result(), limitsHit=[])
        for sent in hogs:
            supervisor.cancel(sent)
        self.assertLessEqual(
            {call.result()["reason"] for call in calls}, {"store_full", "cancelled"}
        )

    @slow
    def test_operations_that_write_little_run_64_at_once(self):
        supervisor = self.start()
        script = "echo a >out; echo b >../state/b; sleep 600; true"
        sent = [bash(script, allow=["sleep"], org=f"org{n % 2}", state=True) for n in range(64)]
        calls = self.hold(supervisor, sent)
        self.release(supervisor)
        for call in calls:
            self.assert_ok(call.result(), limitsHit=[])


@guest_only
@needs("fallocate")
class Growth(Base):
    @slow
    def test_a_raised_size_is_taken_and_a_lowered_one_is_not(self):
        supervisor = self.start(**NO_POOL)
        supervisor.upload("run", "kept", b"kept")
        for configured in (1536 * MIB, 512 * MIB):
            config = merged(supervisor.config, {"disk": {"imageBytes": configured}})
            supervisor.config_file.write_text(to_toml(config))
            self.assertGreater(space(supervisor.start())[0], 1400 * MIB)
            self.assertEqual((supervisor.root / "runs.img").stat().st_size, 1536 * MIB)
        self.assertEqual(supervisor.download("run", "kept"), b"kept")

    def test_the_default_grows_while_it_serves_and_leaves_the_host_room(self):
        disk = self.disk(6144 * MIB, options="noquota")
        supervisor = self.start_supervisor(disk=disk, config={"disk": {"imageBytes": None}})
        first = space(supervisor)[0]
        count, _ = fill_states(supervisor, "greedy", 600)
        self.assertEqual(count, 4, "two thirds of the first image would hold two")
        self.assertGreater(space(supervisor)[0], first * 1.4)
        self.assertGreater(shutil.disk_usage(disk).free, 1024 * MIB)
        self.assert_others_are_served(supervisor)

    @slow
    def test_a_loop_device_whose_node_is_missing(self):
        free = command("losetup", "--find").stdout.strip()
        os.unlink(free)
        supervisor = self.start_supervisor(quotas=False, unit=["CapabilityBoundingSet=CAP_MKNOD"])
        self.assertEqual(supervisor.health()["status"], "GO")
        self.assertEqual(
            os.stat(free).st_rdev, os.stat(supervisor.footprint.visible_root / "runs").st_dev
        )


@guest_only
class AlreadyFull(Base):
    def test_it_starts_and_lets_its_runs_be_fetched_and_deleted(self):
        disk = self.disk(DISK_BYTES)
        supervisor = self.start_supervisor(disk=disk)
        supervisor.upload("run", "kept", b"kept")
        self.assert_ok(supervisor.run(allocate("../state/f", 300, run="big", state=True)))
        supervisor.stop()
        with (disk / "filler").open("wb") as filler:
            for step in (1 << shift for shift in range(30, 11, -1)):
                with suppress(OSError):
                    while True:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, step)

        supervisor.start()
        self.assertEqual(supervisor.health()["status"], "GO")
        self.assertIn("sandbox-supervisor runs", room_check(supervisor)["fix"])
        self.assertEqual(len(supervisor.cli("runs").stdout.splitlines()), 3)
        self.assertEqual(supervisor.download("run", "kept"), b"kept")
        self.assert_ok(supervisor.run(exec_argv(["true"])))
        self.assert_refused(supervisor.artifact("PUT", "run", "new", b"x"), 507, "store_full")
        supervisor.request("DELETE", run_path("big")).expect(200)
        wait_for(lambda: supervisor.artifact("PUT", "run", "new", b"x").status == 200, "room")
