"""A live sandbox's own root, and its snapshots, over the plain protocol."""

import errno
import json
import shutil
import signal
from pathlib import Path

from harness import (
    NO_POOL,
    Scenario,
    host_only,
    needs,
    needs_root,
    wait_for,
)
from harness.box import TOOL, opened
from harness.images import (
    file,
    in_root,
    layer,
    layers_on_disk,
    listed,
    org_path,
    put_image,
)
from harness.trees import DESCRIBE, MAKE


def names(box, folder):
    return [json.loads(line)["name"] for line in box.must(TOOL, "list", folder).splitlines()]


def remove(api, snapshot):
    api.request("DELETE", f"{org_path()}/snapshots/{snapshot['id']}").expect(200)


class EveryMode(Scenario):
    def check_a_snapshot_is_the_tree(self, api):
        box = opened(api)
        described = box.must("python3", "-c", MAKE + DESCRIBE)
        snapshot, again = box.snapshot(), box.snapshot()
        self.assertEqual(snapshot["digest"], again["digest"])
        self.assertEqual(len(layers_on_disk(api)), 1, "an unchanged root adds no layer")
        self.assertEqual(box.must("python3", "-c", DESCRIBE), described)
        self.assert_cleaned_up(box.close())

        mounts = [{"snapshot": again["id"], "path": "/home/user", "at": "/data"}]
        fork = opened(api, snapshot=snapshot["id"], mounts=mounts)
        shown = fork.opening["extensions"]
        self.assert_result(shown["root"]["snapshot"], id=snapshot["id"], digest=again["digest"])
        self.assertEqual(shown["mounts"], [{**mounts[0], "digest": again["digest"]}])
        remove(api, snapshot)
        remove(api, again)
        self.assertEqual(fork.must("python3", "-c", DESCRIBE), described)
        fork.must(TOOL, "write", "file", stdin="changed")
        self.assertEqual(fork.must("python3", "-c", DESCRIBE, cwd="/data"), described)
        self.assertEqual(fork.run([TOOL, "write", "/data/file"])["exitCode"], errno.EROFS)
        self.assert_cleaned_up(fork.close())
        self.assertEqual(layers_on_disk(api), [])
        api.assert_nothing_remains()

    def test_a_snapshot_is_the_tree_and_outlives_its_removal_while_it_is_used(self):
        self.check_a_snapshot_is_the_tree(self.start_supervisor(config=NO_POOL))

    @host_only
    @needs_root
    def test_as_an_ordinary_user(self):
        self.check_a_snapshot_is_the_tree(self.start_supervisor(user="nobody", config=NO_POOL))

    def test_deletions_from_an_image_hold(self):
        api = self.start_supervisor(config=NO_POOL)
        box = opened(api, image=put_image(api, layer(file("app/gone"), file("app/anew/old"))))
        box.must(TOOL, "remove", "/app/gone")
        box.must(TOOL, "remove", "/app/anew")
        box.must(TOOL, "write", "/app/anew/new")
        fork = opened(api, snapshot=box.snapshot()["id"])
        self.assertEqual((names(fork, "/app"), names(fork, "/app/anew")), (["anew"], ["new"]))
        for each in (box, fork):
            self.assert_cleaned_up(each.close())
        api.assert_nothing_remains()


@host_only
class Snapshots(Scenario):
    def test_the_root_is_one_writable_mount_around_the_runtime(self):
        box = opened(self.supervisor)
        script = """import os, pwd
print(pwd.getpwuid(os.getuid()).pw_name, os.environ["USER"], os.environ["HOME"], os.getcwd())
os.mkdir("/made"), os.rename("/made", "/tmp/made"), os.rename("/tmp/made", "/var/tmp/made")
open("/workspace/tmp/same", "w").close(), os.rename("/tmp/same", "same")"""
        self.assertEqual(box.must("python3", "-c", script), "user user /home/user /home/user\n")
        self.assertIn(
            f"[Errno {errno.EPERM}]",
            box.run(["python3", "-c", "import os; os.chown('same', 0, 0)"])["stderr"].decode(),
        )
        for path in ("/usr/new", "/etc/passwd", TOOL):
            self.assertIn(
                box.run([TOOL, "write", path])["exitCode"], (errno.EROFS, errno.EACCES), path
            )
        self.assert_ok(box.close())

    def test_a_list_leaves_only_the_home_and_tmp_writable_and_nothing_there_runs(self):
        narrow = {"allowAll": False, "allow": ["/usr/bin/cp"], "profile": "default"}
        box = opened(self.supervisor, **narrow)
        box.must("/usr/bin/cp", "/usr/bin/cp", "/var/tmp/cp")
        box.must("/usr/bin/cp", "/var/tmp/cp", "cp")
        self.assertEqual(box.run([TOOL, "env", "--", "./cp", "--version"])["exitCode"], 126)
        self.assertEqual(box.run([TOOL, "write", "/elsewhere"])["exitCode"], errno.EACCES)
        fork = opened(self.supervisor, snapshot=box.snapshot()["id"], **narrow)
        self.assertEqual(fork.run([TOOL, "env", "--", "./cp", "--version"])["exitCode"], 126)
        self.assert_ok(box.close())
        fork.close()

    @needs("busybox")
    def test_depth_has_no_limit(self):
        api, snapshot = self.start_supervisor(), None
        busybox = file("busybox", Path(shutil.which("busybox")).read_bytes())
        image = put_image(
            api, layer(busybox, file("app/gone"), file("app/anew/old"), file("app/kept"))
        )
        steps = {
            1: ("remove", "/app/gone"),
            2: ("remove", "/app/anew"),
            3: ("write", "/app/anew/new"),
        }
        steps |= {4: ("mkdir", "/app/brief/inner"), 5: ("remove", "/app/brief")}
        steps |= {6: ("write", "/own/gone"), 7: ("remove", "/own/gone")}
        for depth in range(19):
            box = opened(api, **{"snapshot": snapshot["id"]} if snapshot else {"image": image})
            box.must(TOOL, "write", f"/depths/{depth:02}")
            box.must(TOOL, *steps.get(depth, ("write", "/last")), stdin=str(depth))
            snapshot, before = box.snapshot(), snapshot
            self.assert_ok(box.close())
            if before:
                remove(api, before)
        self.assertEqual(len(layers_on_disk(api)), 4, "the image, a merged layer, and two more")
        api.request("DELETE", f"{org_path()}/images/{image}").expect(200)
        box = opened(api, snapshot=snapshot["id"])
        self.assertEqual(names(box, "/depths"), [f"{depth:02}" for depth in range(19)])
        self.assertEqual((names(box, "/app"), names(box, "/app/anew")), (["anew", "kept"], ["new"]))
        self.assertEqual(box.must(TOOL, "read", "/last"), "18")
        self.assertEqual(box.must("/busybox", "ls", "/own"), "")
        self.assert_ok(box.close())

    def test_it_is_of_one_moment(self):
        box = opened(self.supervisor)
        script = """import itertools, os
for count in itertools.count():
    for name in ("a", "z"):
        os.symlink(str(count), "next"), os.rename("next", name)
    if count == 0 and os.fork():
        break"""
        box.must("python3", "-c", script)
        read = "import os; print(int(os.readlink('a')) - int(os.readlink('z')))"
        for _ in range(3):
            request = in_root(
                "python3", "-c", read, snapshot=box.snapshot()["id"], cwd="/home/user"
            )
            self.assertIn(self.run_ok(request)["stdout"], ("0\n", "1\n"))
        self.assert_ok(box.close())

    def test_it_belongs_to_its_org_and_keeps_its_images_rules(self):
        api = self.supervisor
        box = opened(api, image=put_image(api, layer(file("app/file"))))
        snapshot = box.snapshot()
        self.assert_ok(box.close())
        self.assertEqual(listed(api, "snapshots", "other"), [])
        removal = api.request("DELETE", f"{org_path('other')}/snapshots/{snapshot['id']}")
        self.assert_refused(removal, 404, "not_found")
        mount = {"snapshot": snapshot["id"], "at": "/data"}
        for fields, reason in (
            ({"snapshot": snapshot["id"], "org": "other"}, "snapshot_not_found"),
            ({"mounts": [mount], "org": "other"}, "snapshot_not_found"),
            ({"mounts": [{**mount, "path": "/absent"}]}, "snapshot_not_found"),
            ({"snapshot": snapshot["id"], "profile": "build"}, "images_not_permitted"),
        ):
            self.assert_result(api.run(in_root(TOOL, **fields)), status="denied", reason=reason)
        self.assert_refused(api.request("POST", f"{box.path}/snapshots"), 410, "sandbox_ended")

    def test_a_kill_at_each_step_loses_nothing_that_was_acknowledged(self):
        api = self.start_supervisor(config=NO_POOL)
        box = opened(api)
        box.must(TOOL, "write", "/file", stdin="kept")
        kept, before = box.snapshot(), layers_on_disk(api)
        api.stop(signal.SIGKILL)
        for step in ("Draft", "Layer", "Publish", "Forget", "RemoveLayers"):
            box = opened(
                api.start({"SANDBOX_SUPERVISOR_FAULT": f"{step}:kill"}), snapshot=kept["id"]
            )
            box.must(TOOL, "write", "/file", stdin="lost")
            with self.assertRaises(OSError, msg=step):
                remove(api, box.snapshot())
            self.assertEqual(api.daemon.wait(), -signal.SIGKILL)
            wait_for(lambda: not api.listening() and not api.footprint.processes(), "all to die")
            self.assertEqual(listed(api.start(), "snapshots"), [kept])
            self.assertEqual(layers_on_disk(api), before, step)
            self.assert_ok(
                api.run(in_root(TOOL, "read", "/file", snapshot=kept["id"])), stdout="kept"
            )
            api.assert_nothing_remains()
            api.stop()
