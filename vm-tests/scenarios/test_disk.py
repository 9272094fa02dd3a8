"""Quotas and the disk rate on each kind of data disk, and a disk that fills up."""

import os
import struct

from harness import (
    MIB,
    Scenario,
    bash,
    command,
    exec_argv,
    guest_only,
    host_only,
    run_path,
    wait_for,
)

FILL = "dd if=/dev/zero bs=64k count=512 of="
SLOW_DISK = {"limits": {"ioBytesPerSecond": 128 << 10}}


@guest_only
class Quotas(Scenario):
    def test_a_full_tmp_leaves_output_and_logs_their_share(self):
        script = f"{FILL}/tmp/f || head -c 2M /dev/zero | tee out >../logs/log"
        request = bash(script, allow=["dd", "head", "tee"], profile="small")
        result = self.run_ok(request, limitsHit=["workspace"])
        self.assertEqual(len(self.supervisor.download(result["runId"], "out")), 2 * MIB)

    def test_home_lies_inside_the_tmp_quota(self):
        result = self.supervisor.run(bash(f"{FILL}$HOME/f", allow=["dd"], profile="small"))
        self.assert_result(result, reason="workspace_quota_exceeded", limitsHit=["workspace"])

    def test_inodes_are_counted(self):
        script = "for i in {1..999}; do : >/tmp/$i || exit; done"
        result = self.supervisor.run(bash(script, profile="small"))
        self.assert_result(result, reason="workspace_quota_exceeded", limitsHit=["workspace"])

    def test_a_reused_project_starts_empty(self):
        config = {"uids": {"count": 3}, "admission": {"maxConcurrent": 1}, "pool": {"max": 1}}
        supervisor = self.start_supervisor(config=config)
        argv = ["dd", "if=/dev/zero", "of=/tmp/f", "bs=64k", "count=40"]
        results = [supervisor.run(exec_argv(argv, profile="small")) for _ in range(6)]
        for result in results:
            self.assert_ok(result, limitsHit=[])
        self.assertLessEqual(len({result["observed"]["hostUid"] for result in results}), 3)

    def test_ext4_with_project_quotas(self):
        mkfs = ["mkfs.ext4", "-q", "-O", "quota,project", "-E", "quotatype=prjquota"]
        supervisor = self.start_supervisor(disk=self.disk(2048 * MIB, mkfs))
        result = supervisor.run(bash(f"{FILL}/tmp/f", allow=["dd"], profile="small"))
        self.assert_result(result, reason="workspace_quota_exceeded", limitsHit=["workspace"])
        self.assertIn("Disk quota exceeded", result["stderr"])
        self.assert_cleaned_up(result)
        supervisor.assert_nothing_remains()


class Collection(Scenario):
    @host_only
    def test_a_sparse_tebibyte_is_not_copied(self):
        result = self.supervisor.run(exec_argv(["truncate", "-s", "1T", "holes"]))
        self.assertTrue(result["status"] == "error" or result["payload"]["skipped"], result)
        self.assertEqual(self.supervisor.artifacts(result["runId"]), [])


@guest_only
class Rate(Scenario):
    def assert_throttled(self, supervisor):
        argv = ["dd", "if=/dev/zero", "of=/tmp/f", "bs=16k", "count=24", "oflag=direct"]
        result = supervisor.run(exec_argv(argv, profile="slow"))
        self.assert_ok(result)
        self.assertGreaterEqual(result["usage"]["ioWriteBytes"], 384 << 10)
        self.assertGreater(result["durationMs"], 2000, "384 KiB at 128 KiB/s")
        return result["limits"]["ioMax"]

    def test_on_the_image_and_lifted_for_writeback(self):
        supervisor = self.start_supervisor(quotas=False, profiles={"slow": SLOW_DISK})
        self.assert_throttled(supervisor)
        # At the limit, writing this back would take six minutes: past the scenario's deadline.
        argv = ["dd", "if=/dev/zero", "of=out", "bs=1M", "count=45"]
        self.assert_ok(supervisor.run(exec_argv(argv, profile="slow")))
        command("sync", "--file-system", supervisor.footprint.visible_root / "runs")

    def test_on_a_partition_it_is_set_on_the_whole_disk(self):
        folder = self.folder()
        with (folder / "image").open("wb") as image:
            entry = struct.pack("<4xB3xII", 0x83, 2048, 4_000_000)
            image.write(bytes(446) + entry + bytes(48) + b"\x55\xaa")
            image.truncate(2048 * MIB)
        device = command("losetup", "--find", "--show", "-P", folder / "image").stdout.strip()
        self.addCleanup(command, "losetup", "--detach", device)
        wait_for(lambda: os.path.exists(f"{device}p1"), "the partition")
        command("mkfs.xfs", "-q", f"{device}p1")
        command("mount", "--mkdir", "-o", "prjquota", f"{device}p1", folder / "disk")
        self.addCleanup(command, "umount", "--lazy", folder / "disk")
        supervisor = self.start_supervisor(disk=folder / "disk", profiles={"slow": SLOW_DISK})
        [io] = self.assert_throttled(supervisor)
        self.assertEqual(os.makedev(io["major"], io["minor"]), os.stat(device).st_rdev)


@guest_only
class Image(Scenario):
    def test_none_is_made_that_would_hide_stored_runs(self):
        supervisor = self.start_supervisor(quotas=False, unit=["LimitCORE=0"])
        supervisor.upload("run", "kept", b"kept")
        supervisor.unit = []
        (check,) = (check for check in supervisor.start().health()["checks"] if not check["ok"])
        self.assertIn("would hide the runs", check["detail"])
        self.assertEqual(supervisor.download("run", "kept"), b"kept")
        supervisor.request("DELETE", run_path("run")).expect(200)
        self.assert_ok(supervisor.start().run(exec_argv(["true"])))
        self.assertTrue((supervisor.root / "runs.img").exists())


@guest_only
class FullDisk(Scenario):
    def test_a_clear_error_and_then_recovery(self):
        disk = self.disk(1536 * MIB)
        supervisor = self.start_supervisor(disk=disk)
        supervisor.upload("run", "kept", b"kept")
        filler = disk / "filler"
        with filler.open("wb") as file:
            size, step = 0, 1024 * MIB
            while step >= 4096:
                try:
                    os.posix_fallocate(file.fileno(), size, step)
                    size += step
                except OSError:
                    step //= 2

        upload = supervisor.artifact("PUT", "run", "big", bytes(MIB))
        self.assert_refused(upload, 507, "store_full")
        write = ["dd", "if=/dev/zero", "of=out", "bs=64k", "count=16"]
        for profile in ("default", "small"):  # parked, and cold
            result = supervisor.run(exec_argv(write, run="run", profile=profile))
            self.assertNotEqual((result["status"], result["exitCode"]), ("ok", 0))
            self.assertRegex(f"{result['message']} {result['stderr']}", "(?i)no space|disk is full")
            self.assert_cleaned_up(result)
        self.assertEqual(supervisor.download("run", "kept"), b"kept")

        filler.unlink()
        wait_for(lambda: os.statvfs(disk).f_bavail > 100_000, "XFS to free the space")
        self.assert_ok(supervisor.run(exec_argv(write, run="run")))
        self.assertEqual([a["path"] for a in supervisor.artifacts("run")], ["kept", "out"])
        self.assertEqual(supervisor.health()["status"], "GO")
        supervisor.assert_nothing_remains()
