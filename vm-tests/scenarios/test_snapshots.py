"""A live sandbox's own root, and its snapshots, over the plain protocol."""

import errno
import json
import shutil
import signal
from pathlib import Path

from harness import (
    NO_POOL,
    Scenario,
    dispatch,
    fresh,
    host_only,
    needs,
    needs_root,
    run_path,
    wait_for,
)
from harness.images import (
    TOOL,
    file,
    in_root,
    layer,
    layers_on_disk,
    listed,
    org_path,
    put_image,
)
from harness.trees import DESCRIBE, MAKE


class Box:
    def __init__(self, api, **fields):
        request = dispatch("open_sandbox", **{"allowAll": True, **fields})
        status = api.request("POST", "/v1/sandbox/sandboxes", request).expect(200).json
        assert status["opening"], status["result"]
        self.api, self.opening = api, status["opening"]
        self.path = f"{run_path(request['runId'], request['orgId'])}/sandboxes/{request['id']}"

    def attempt(self, *argv, **fields):
        """Its exit code, and all that it printed."""
        request = {"id": fresh("command"), "argv": argv, **fields}
        answer = self.api.request("POST", f"{self.path}/commands", request).expect(200)
        *lines, last = map(json.loads, answer.body.splitlines())
        return last["receipt"]["exitCode"], "".join(line.get("data", "") for line in lines)

    def run(self, *argv, **fields):
        code, printed = self.attempt(*argv, **fields)
        assert code == 0, (argv, code, printed)
        return printed

    def names(self, folder):
        return [json.loads(line)["name"] for line in self.run(TOOL, "list", folder).splitlines()]

    def snapshot(self):
        return self.api.request("POST", f"{self.path}/snapshots").expect(200).json

    def close(self):
        result = self.api.request("POST", f"{self.path}/close").expect(200).json
        assert result["status"] == "ok", result
        return result


def remove(api, snapshot):
    api.request("DELETE", f"{org_path()}/snapshots/{snapshot['id']}").expect(200)


class EveryMode(Scenario):
    def check_a_snapshot_is_the_tree(self, api):
        box = Box(api)
        described = box.run("python3", "-c", MAKE + DESCRIBE)
        snapshot, again = box.snapshot(), box.snapshot()
        self.assertEqual(snapshot["digest"], again["digest"])
        self.assertEqual(len(layers_on_disk(api)), 1, "an unchanged root adds no layer")
        self.assertEqual(box.run("python3", "-c", DESCRIBE), described)
        self.assert_cleaned_up(box.close())

        mounts = [{"snapshot": again["id"], "path": "/home/user", "at": "/data"}]
        fork = Box(api, snapshot=snapshot["id"], mounts=mounts)
        shown = fork.opening["extensions"]
        self.assert_result(shown["root"]["snapshot"], id=snapshot["id"], digest=again["digest"])
        self.assertEqual(shown["mounts"], [{**mounts[0], "digest": again["digest"]}])
        remove(api, snapshot)
        remove(api, again)
        self.assertEqual(fork.run("python3", "-c", DESCRIBE), described)
        fork.run(TOOL, "write", "file", stdin="changed")
        self.assertEqual(fork.run("python3", "-c", DESCRIBE, cwd="/data"), described)
        self.assertEqual(fork.attempt(TOOL, "write", "/data/file")[0], errno.EROFS)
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
        box = Box(api, image=put_image(api, layer(file("app/gone"), file("app/anew/old"))))
        box.run(TOOL, "remove", "/app/gone")
        box.run(TOOL, "remove", "/app/anew")
        box.run(TOOL, "write", "/app/anew/new")
        fork = Box(api, snapshot=box.snapshot()["id"])
        self.assertEqual((fork.names("/app"), fork.names("/app/anew")), (["anew"], ["new"]))
        for each in (box, fork):
            self.assert_cleaned_up(each.close())
        api.assert_nothing_remains()


@host_only
class Snapshots(Scenario):
    def test_the_root_is_one_writable_mount_around_the_runtime(self):
        box = Box(self.supervisor)
        script = """import os, pwd
print(pwd.getpwuid(os.getuid()).pw_name, os.environ["USER"], os.environ["HOME"], os.getcwd())
os.mkdir("/made"), os.rename("/made", "/tmp/made"), os.rename("/tmp/made", "/var/tmp/made")
open("/workspace/tmp/same", "w").close(), os.rename("/tmp/same", "same")"""
        self.assertEqual(box.run("python3", "-c", script), "user user /home/user /home/user\n")
        self.assertIn(
            f"[Errno {errno.EPERM}]",
            box.attempt("python3", "-c", "import os; os.chown('same', 0, 0)")[1],
        )
        for path in ("/usr/new", "/etc/passwd", TOOL):
            self.assertIn(box.attempt(TOOL, "write", path)[0], (errno.EROFS, errno.EACCES), path)
        box.close()

    def test_a_list_leaves_only_the_home_and_tmp_writable_and_nothing_there_runs(self):
        narrow = {"allowAll": False, "allow": ["/usr/bin/cp"], "profile": "default"}
        box = Box(self.supervisor, **narrow)
        box.run("/usr/bin/cp", "/usr/bin/cp", "/var/tmp/cp")
        box.run("/usr/bin/cp", "/var/tmp/cp", "cp")
        self.assertEqual(box.attempt(TOOL, "env", "--", "./cp", "--version")[0], 126)
        self.assertEqual(box.attempt(TOOL, "write", "/elsewhere")[0], errno.EACCES)
        fork = Box(self.supervisor, snapshot=box.snapshot()["id"], **narrow)
        self.assertEqual(fork.attempt(TOOL, "env", "--", "./cp", "--version")[0], 126)
        box.close()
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
            box = Box(api, **{"snapshot": snapshot["id"]} if snapshot else {"image": image})
            box.run(TOOL, "write", f"/depths/{depth:02}")
            box.run(TOOL, *steps.get(depth, ("write", "/last")), stdin=str(depth))
            snapshot, before = box.snapshot(), snapshot
            box.close()
            if before:
                remove(api, before)
        self.assertEqual(len(layers_on_disk(api)), 4, "the image, a merged layer, and two more")
        api.request("DELETE", f"{org_path()}/images/{image}").expect(200)
        box = Box(api, snapshot=snapshot["id"])
        self.assertEqual(box.names("/depths"), [f"{depth:02}" for depth in range(19)])
        self.assertEqual((box.names("/app"), box.names("/app/anew")), (["anew", "kept"], ["new"]))
        self.assertEqual(box.run(TOOL, "read", "/last"), "18")
        self.assertEqual(box.run("/busybox", "ls", "/own"), "")
        box.close()

    def test_it_is_of_one_moment(self):
        box = Box(self.supervisor)
        script = """import itertools, os
for count in itertools.count():
    for name in ("a", "z"):
        os.symlink(str(count), "next"), os.rename("next", name)
    if count == 0 and os.fork():
        break"""
        box.run("python3", "-c", script)
        read = "import os; print(int(os.readlink('a')) - int(os.readlink('z')))"
        for _ in range(3):
            request = in_root(
                "python3", "-c", read, snapshot=box.snapshot()["id"], cwd="/home/user"
            )
            self.assertIn(self.run_ok(request)["stdout"], ("0\n", "1\n"))
        box.close()

    def test_it_belongs_to_its_org_and_keeps_its_images_rules(self):
        api = self.supervisor
        box = Box(api, image=put_image(api, layer(file("app/file"))))
        snapshot = box.snapshot()
        box.close()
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
        box = Box(api)
        box.run(TOOL, "write", "/file", stdin="kept")
        kept, before = box.snapshot(), layers_on_disk(api)
        api.stop(signal.SIGKILL)
        for step in ("Draft", "Layer", "Publish", "Forget", "RemoveLayers"):
            box = Box(api.start({"SANDBOX_SUPERVISOR_FAULT": f"{step}:kill"}), snapshot=kept["id"])
            box.run(TOOL, "write", "/file", stdin="lost")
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
