"""Snapshots, forks, shared data and images, through the Python client."""

import shutil

from harness import Scenario, cli, clients, fresh, host_only, needs  # noqa: F401

# isort: split
import sandbox_supervisor as sdk


@host_only
class Snapshots(Scenario):
    def setUp(self):
        self.org = fresh("org")
        options = {"socket": self.supervisor.socket, "org": self.org, "development": True}
        self.client = self.enterContext(sdk.Client(**options))

    def test_a_snapshot_outlives_its_sandbox(self):
        client = self.client
        with client.open() as box:
            box.files.write("data/a", "before")
            snapshot = box.snapshot()
            box.files.write("data/a", "after")
        self.assertEqual(client.snapshots(), [snapshot])
        self.assertEqual(
            client.run(["cat", "/home/user/data/a"], snapshot=snapshot).stdout, "before"
        )
        mount = {"snapshot": snapshot, "path": "/home/user/data", "at": "/data"}
        with client.open(mounts=[mount]) as box:
            self.assertEqual(box.files.read("/data/a"), b"before")
            self.assertRaisesRegex(OSError, "Read-only", box.files.write, "/data/a", "")
        with client.open(snapshot=snapshot.id) as box:
            client.remove_snapshot(snapshot)
            self.assertEqual(box.files.read("data/a"), b"before")
        self.assertRaisesRegex(
            sdk.OperationDenied, "snapshot_not_found", client.open, snapshot=snapshot
        )

    def test_forks_have_its_files_state_and_env_and_go_their_own_ways(self):
        with self.client.open(state=True, env={"A": "env"}) as box:
            box.shell("mkdir /made; echo root >/made/f; echo state >/workspace/state/f")
            forks = [*box.fork(2), *self.client.attach(box.id).fork()]
        self.assertEqual(self.client.snapshots(), [])
        script = (
            "cat /made/f /workspace/state/f; echo $A; echo own | tee /made/f >/workspace/state/f"
        )
        for fork in forks:
            with fork:
                self.assertEqual(fork.shell(script).stdout, "root\nstate\nenv\n")
                fork.files.write("/workspace/output/name", fork.id)
        for fork in forks:
            stored = self.client.files.read(fork.close().artifacts[0])
            self.assertEqual([stored, fork.outputs.read("name")], [fork.id.encode()] * 2)
        self.assertEqual(self.client.state.read("f"), b"state\n")

    def test_a_state_is_copied_or_mounted(self):
        self.client.state.write("f", "shared")
        copy = self.client.for_run()
        copy.copy_state(self.client.run_id)
        self.assertEqual(copy.state.read("f"), b"shared")
        mounts = [{"state": self.client.run_id, "at": "/data"}]
        self.assertEqual(copy.run(["cat", "/data/f"], mounts=mounts).stdout, "shared")

    @needs("/usr/bin/busybox")
    def test_an_image_without_bash(self):
        (programs := self.folder() / "bin").mkdir()
        shutil.copy("/usr/bin/busybox", programs)
        for name in ("sh", "printenv"):
            (programs / name).symlink_to("busybox")
        place = "--socket", self.supervisor.socket, "--org", self.org, "--development"
        done = cli("image", "import", *place, "tiny/box:1", programs.parent)
        self.assertEqual(done.returncode, 0, done.stderr)
        (image,) = [one for one in self.client.images() if not one.shared]
        result = self.client.shell("echo $A /bin/p*", image=image.name, env={"A": "1"})
        self.assertEqual(result.stdout, "1 /bin/printenv\n")
        self.assertEqual(result.raw["extensions"]["root"]["image"]["digest"], image.digest)
        self.client.remove_image(image)
        self.assertRaisesRegex(
            sdk.OperationDenied, "image_not_found", self.client.open, image=image.name
        )
