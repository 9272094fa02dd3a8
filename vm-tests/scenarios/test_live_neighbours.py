"""What one live sandbox must not be able to take from root or from other orgs."""

import json

from harness import MIB, Scenario, exec_argv, fresh, guest_only, host_only, run_path, wait_for
from harness.box import SANDBOXES, open_sandbox, opened
from harness.images import digest, file, import_body, in_root, layer, send_image

FOREVER = ["sleep", "3600"]


class Neighbours(Scenario):
    def open(self, api=None, **fields):
        box = opened(api or self.supervisor, **fields)
        if not api:
            self.addCleanup(box.close)
        return box

    def snapshot(self, box):
        return box.api.request("POST", f"{box.path}/snapshots")


@host_only
class Shared(Neighbours):
    def test_running_commands_hold_none_of_the_hosts_request_memory(self):
        supervisor = self.start_supervisor(config={"admission": {"maxRequestBytes": 8 * MIB}})
        box = self.open(supervisor)
        jobs = [box.start(FOREVER, stdin="x" * 3 * MIB) for _ in range(3)]
        self.assert_ok(supervisor.run(exec_argv(["true"])))
        box.close()
        self.assertEqual([job.wait()["status"] for job in jobs], ["cancelled"] * 3)

    def test_snapshots_of_a_sandbox_that_does_not_answer_hold_up_no_other(self):
        api, run = self.supervisor, fresh("run")
        holder = exec_argv(FOREVER, run=run, state=True, timeoutMs=600_000)
        held = api.submit(holder)
        request = open_sandbox(run=run, state=True)
        path = f"{run_path(run)}/sandboxes/{request['id']}"
        waiting = [api.send("POST", SANDBOXES, request)]
        wait_for(lambda: api.get(f"{path}/receipts").status == 200, "the sandbox to queue")
        waiting += [api.send("POST", f"{path}/snapshots") for _ in range(8)]

        self.snapshot(self.open()).expect(200)

        api.request("POST", f"{path}/close").expect(200)
        api.cancel(holder)
        self.assert_result(held.result(), status="cancelled")
        for connection in waiting:
            connection.close()

    def test_root_reads_no_file_for_a_name_that_the_path_lacks(self):
        box = self.open()
        self.assertEqual(box.bash("echo '#!/only-root-read-this' >/unreached")["exitCode"], 0)
        snapshot = self.snapshot(box).expect(200).json["id"]
        result = self.supervisor.run(in_root("unreached", snapshot=snapshot))
        self.assert_result(result, reason="executable_not_found")
        self.assertNotIn("only-root-read-this", json.dumps(result))

    def test_no_layer_can_pose_as_a_stack_of_others(self):
        """Orgs share a stack by the hash of this text, so it must never be taken for a tar."""
        text = " ".join(digest(layer(file(name))) for name in "ab").encode()
        answer = send_image(self.supervisor, fresh("image"), import_body([text]))
        self.assertIn("cannot be unpacked", answer.expect(400).json["error"]["message"])


@guest_only
class Attributes(Neighbours):
    def test_a_snapshot_reads_only_so_much_of_them(self):
        box = self.open()
        code = "import os\nfor n in range(20): os.setxattr('/tmp', f'user.{n}', bytes(60000))"
        made = box.run(["python3", "-c", code])
        if b"No space left" in made["stderr"]:
            self.skipTest("this disk keeps few attributes")
        self.assertEqual(made["exitCode"], 0, made)
        error = self.snapshot(box).json["error"]
        self.assertEqual(error["code"], "store_full")
        self.assertIn("extended attributes", error["message"])
