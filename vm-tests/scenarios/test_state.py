"""A run's lasting folder."""

import os
import signal
import threading
from urllib.parse import quote

from harness import (
    MIB,
    ORG,
    Scenario,
    bash,
    fresh,
    guest_only,
    host_only,
    needs,
    needs_root,
    python,
    run_path,
    wait_for,
)
from harness.api import in_background

STATE = "/workspace/state"
TOOLS = ["cat", "chmod", "git", "head", "ln", "ls", "mkdir", "readlink", "rm", "sleep", "stat"]


def in_state(script, run, **fields):
    return bash(f"set -e; {script}", allow=TOOLS, run=run, state=True, cwd=STATE, **fields)


def route(api, method, run, path, body=None, query="", org=ORG):
    return api.request(method, f"{run_path(run, org)}/state/{quote(path)}{query}", body)


def listed(api, run):
    return api.get(f"{run_path(run)}/state").expect(200).json


class Keeping(Scenario):
    def test_symlinks_modes_and_home_last_for_one_run_of_one_org(self):
        run = fresh("run")
        make = "mkdir -m 750 d; echo x >d/f; chmod 600 d/f; ln d/f h; ln -s d/f l; echo rc >~/.rc"
        self.run_ok(in_state(make, run), artifacts=[])
        show = "stat -c '%a %h' d/f; stat -c %a d; readlink l; [ -O d/f ]; echo y >>l; cat h ~/.rc"
        self.run_ok(in_state(show, run), stdout="600 2\n750\nd/f\nx\ny\nrc\n")
        self.run_ok(in_state("[ ! -e d ]", fresh("run")))
        self.run_ok(in_state("[ ! -e d ]", run, org="other"))
        self.run_ok(bash(f"[ ! -e {STATE}/d -a ! -e ~/.rc ]", run=run))

    @needs("/usr/bin/git")
    def test_a_git_checkout_is_its_users_own_under_each_uid(self):
        run = fresh("run")
        identity = "git config --global user.name A; git config --global user.email a@example.org"
        self.run_ok(in_state(f"{identity}; git init -q r; cd r; : >f; git add f", run))
        script = "cd r; git commit -qm first; git status --short; git log --format='%an %s'"
        self.run_ok(in_state(script, run), stdout="A first\n", stderr="")

    def test_one_user_at_a_time_and_it_lasts_through_a_cancel(self):
        api, run = self.supervisor, fresh("run")
        holder = in_state("echo kept >f; sleep 300", run)
        result = api.submit(holder)
        api.wait_for_program("sleep")
        for answer in (
            route(api, "GET", run, "f"),
            route(api, "PUT", run, "f", b"x"),
            api.request("DELETE", run_path(run)),
        ):
            self.assert_refused(answer, 409, "run_busy")
        self.run_ok(bash(":", run=run))
        api.cancel(holder)
        self.assert_result(result.result(), status="cancelled")
        self.assertEqual(route(api, "GET", run, "f").expect(200).body, b"kept\n")

    def test_the_routes_and_operations_edit_each_others_files(self):
        api, run = self.supervisor, fresh("run")
        self.assertEqual(listed(api, run), {"artifacts": []})
        stored = route(api, "PUT", run, "src/a b", b"1\n", "?executable=true").expect(200).json
        self.assertEqual(listed(api, run)["artifacts"], [stored])
        script = "stat -c %a 'src/a b'; [ -O src ]; echo 2 >>'src/a b'; : >src/new"
        self.run_ok(in_state(script, run), stdout="755\n")
        self.assertEqual(route(api, "GET", run, "src/a b").expect(200).body, b"1\n2\n")
        route(api, "DELETE", run, "src/new").expect(200)
        self.run_ok(in_state("ls src", run), stdout="a b\n")
        api.request("DELETE", run_path(run)).expect(200)
        self.run_ok(in_state("[ ! -e src ]", run))

    @host_only
    def test_a_listing_is_narrowed_and_need_not_hash(self):
        api, run = self.supervisor, fresh("run")
        self.run_ok(in_state("mkdir d; echo x >d/f; echo y >dd; ln -s f d/l", run))
        found = api.get(f"{run_path(run)}/state?path=d").expect(200).json
        self.assertEqual([entry["path"] for entry in found["artifacts"]], ["d/f"])
        self.assertEqual([entry["path"] for entry in found["nodes"]], ["d", "d/l"])
        del found["artifacts"][0]["hash"]
        cheap = api.get(f"{run_path(run)}/state?path=d%2Ff&hashes=false").expect(200).json
        self.assertEqual(cheap, {"artifacts": [], "unhashed": found["artifacts"]})

    @host_only
    def test_requests_never_refuse_an_operation(self):
        api, run = self.supervisor, fresh("run")
        self.run_ok(in_state("head -c 20M /dev/zero >large", run))
        done = threading.Event()
        self.addCleanup(done.set)

        def keep_listing():
            statuses = set()
            while not done.is_set():
                statuses.add(api.get(f"{run_path(run)}/state").status)
            return statuses

        lister = in_background(keep_listing)
        for _ in range(15):
            self.run_ok(in_state(":", run))
            route(api, "GET", run, "absent").expect(404)
        done.set()
        self.assertLessEqual(lister.result(), {200, 409})

    def test_it_outlives_the_daemon_and_then_expires(self):
        api = self.start_supervisor()
        self.assert_ok(api.run(in_state("echo kept >f", "run")))
        api.upload("run", "artifact", b"")
        api.stop(signal.SIGKILL)
        self.assert_ok(api.start().run(in_state("cat f", "run")), stdout="kept\n")
        api.stop()
        with api.config_file.open("a") as config:
            config.write("\n[store]\nstateExpireSeconds = 1\n")
        api.start()
        usage = f"{run_path('run')}/usage"
        wait_for(lambda: api.get(usage).json == {"bytes": 0, "files": 1}, "the state to expire")
        self.assertEqual(listed(api, "run"), {"artifacts": []})
        api.assert_nothing_remains()

    @host_only
    @needs_root
    def test_under_an_ordinary_user(self):
        api = self.start_supervisor(user="nobody")
        self.assert_ok(api.run(in_state("mkdir d; echo x >d/f; echo y >g; chmod 0 d", "run")))
        self.assertEqual(route(api, "GET", "run", "g").expect(200).body, b"y\n")
        self.assertEqual([entry["path"] for entry in listed(api, "run")["skipped"]], ["d"])
        self.assert_ok(api.run(in_state("stat -c %a d", "run")), stdout="0\n")
        api.request("DELETE", run_path("run")).expect(200)
        self.assertEqual(listed(api, "run"), {"artifacts": []})


@guest_only
class Quota(Scenario):
    def test_it_holds_across_operations_and_for_the_routes(self):
        self.check_quota(self.supervisor)

    def test_on_ext4_where_root_could_pass_it(self):
        disk = self.disk(2048 * MIB, ("mkfs.ext4", "-q", "-O", "quota,project"))
        unit = ["CapabilityBoundingSet=CAP_SYS_RESOURCE"]
        self.check_quota(self.start_supervisor(disk=disk, unit=unit))

    def check_quota(self, api):
        run = fresh("run")

        def write(name):
            return api.run(in_state(f"head -c 2500K /dev/zero >{name}", run, profile="small"))

        first = write("first")
        self.assert_ok(first, limitsHit=[])
        self.assert_result(first["limits"], stateMaxBytes=4 * MIB)
        usage = api.get(f"{run_path(run)}/usage").json
        self.assertTrue(2500 << 10 <= usage["bytes"] <= 4 * MIB, usage)
        self.assert_refused(route(api, "PUT", run, "put", bytes(2 * MIB)), 507, "store_full")
        self.assert_result(write("second"), reason="workspace_quota_exceeded", limitsHit=["state"])
        for name in ("first", "second"):
            route(api, "DELETE", run, name).expect(200)
        route(api, "PUT", run, "put", bytes(3 * MIB)).expect(200)
        api.request("DELETE", run_path(run)).expect(200)
        self.assert_ok(write("again"), limitsHit=[])


HOSTILE = """
import os, socket, sys
os.symlink(sys.argv[1], "folder"); os.symlink(sys.argv[1] + "/canary", "file")
os.mkfifo("fifo"); socket.socket(socket.AF_UNIX).bind("socket")
open("sparse", "w").truncate(1 << 40)
open("plain", "w").write("x"); os.chmod("plain", 0o6755)
open(b"\\xff", "w")
for _ in range(3000):
    os.mkdir("d"); os.chdir("d")
os.chmod(".", 0); os.chmod("/workspace/state", 0)
"""


class Hostile(Scenario):
    def setUp(self):
        self.outside = self.folder()
        (self.outside / "canary").write_text("alive")

    def tearDown(self):
        self.assertEqual(os.listdir(self.outside), ["canary"])
        self.assertEqual((self.outside / "canary").read_text(), "alive")

    def test_contents_reach_nothing_through_the_routes_or_the_cleanup(self):
        api, run = self.supervisor, fresh("run")
        plant = python(HOSTILE, run=run, state=True, cwd=STATE)
        plant["args"]["argv"].append(str(self.outside))
        self.run_ok(plant)
        found = listed(api, run)
        self.assertEqual([entry["path"] for entry in found["artifacts"]], ["plain", "\U0010feff"])
        self.assertEqual(found["artifacts"][0]["mode"], 0o755)
        links = [node["path"] for node in found["nodes"] if node["kind"] == "symlink"]
        self.assertEqual(links, ["file", "folder"])
        self.assertEqual(len(found["skipped"]), 4, found["skipped"])
        for path in ("file", "folder/canary", "fifo", "socket"):
            self.assert_refused(route(api, "GET", run, path), 404, "not_found")
        self.assert_refused(route(api, "GET", run, "sparse"), 400, "invalid_request")
        self.assert_refused(route(api, "DELETE", run, "folder/canary"), 404, "not_found")
        self.assert_refused(route(api, "PUT", run, "folder/new", b"x"), 400, "invalid_request")
        for path in ("file", "fifo"):
            route(api, "PUT", run, path, b"replaced").expect(200)
        self.run_ok(in_state("cat file fifo", run), stdout="replaced" * 2)
        api.request("DELETE", run_path(run)).expect(200)
        self.assertEqual(listed(api, run), {"artifacts": []})

    def test_a_home_that_became_a_symlink_is_not_followed_by_the_next_start(self):
        run = fresh("run")
        self.run_ok(in_state(f"rm -r ~; ln -s {self.outside}/new ~", run))
        self.run_ok(in_state("readlink ~", run), stdout=f"{self.outside}/new\n")
