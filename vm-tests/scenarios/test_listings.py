"""What an operator sees: `runs`, `ps`, their routes, the store's metrics and the log."""

import json
from datetime import UTC, datetime

from harness import (
    MIB,
    NO_POOL,
    ORG,
    Scenario,
    bash,
    exec_argv,
    fresh,
    host_only,
    run_path,
    wait_for,
)
from harness.site import open_site

RUNS, OPS = "/v1/sandbox/runs", "/v1/sandbox/ops"
SLEEP = ["sleep", "600"]


def names(listing):
    return [f"{run['orgId']}/{run['runId']}" for run in listing["runs"]]


def rows(output):
    return [line.split() for line in output.splitlines()]


@host_only
class OnTheSocket(Scenario):
    def test_runs_and_metrics_count_artifacts_and_states(self):
        supervisor = self.start_supervisor(config=NO_POOL)
        fill = "printf %1048576s >../state/big"
        self.assert_ok(supervisor.run(bash(fill, org="a", run="state", state=True)))
        metrics = supervisor.metrics()
        self.assertEqual((metrics["sandbox_store_runs"], metrics["sandbox_store_states"]), (1, 1))
        self.assertGreaterEqual(metrics["sandbox_store_bytes"], MIB)
        self.assertGreater(metrics["sandbox_disk_free_bytes"], 0)

        supervisor.upload("files", "one", b"12345", "a")
        supervisor.upload("files", "one", b"1", "a-b")
        supervisor.request("PUT", run_path("files", "a") + "/expiry", {"seconds": 7200}).expect(200)
        self.assert_ok(supervisor.run(bash("true", org="a", run="empty")))
        files, state = supervisor.get(f"{RUNS}?org=a").expect(200).json["runs"]
        self.assert_result(files, runId="files", bytes=5, files=1, stateBytes=0)
        self.assert_result(state, runId="state", bytes=state["stateBytes"], expiresAt=None)
        self.assertGreaterEqual(state["bytes"], MIB)
        used, expires = (datetime.fromisoformat(files[key]) for key in ("lastUsedAt", "expiresAt"))
        self.assertAlmostEqual(used.timestamp(), datetime.now(UTC).timestamp(), delta=300)
        self.assertEqual((expires - used).total_seconds(), 7200)

        first = supervisor.get(f"{RUNS}?limit=2").json
        last = supervisor.get(f"{RUNS}?limit=2&after={first['next']}").json
        self.assertEqual((names(first), names(last)), (["a-b/files", "a/files"], ["a/state"]))
        self.assertIsNone(last["next"])
        for query in ("limit=0", "org=a/b", "orgs=a"):
            self.assert_refused(supervisor.get(f"{RUNS}?{query}"), 400, "invalid_request")

        title, largest, other = rows(supervisor.cli("runs", "--development", "--org", "a").stdout)
        self.assertEqual(" ".join(title), "ORG RUN SIZE STATE FILES LAST USE EXPIRES")
        self.assertEqual((largest[1:4], largest[-1]), (["state", "1", "MiB"], "never"))
        self.assertEqual((other[1:4], other[-2]), (["files", "5", "B"], "in"))

        supervisor.start()
        self.assertEqual(supervisor.metrics()["sandbox_store_state_bytes"], state["stateBytes"])
        for run in json.loads(supervisor.cli("runs", "--development", "--json").stdout)["runs"]:
            supervisor.request("DELETE", run_path(run["runId"], run["orgId"])).expect(200)
        metrics = supervisor.metrics()
        self.assertEqual((metrics["sandbox_store_runs"], metrics["sandbox_store_bytes"]), (0, 0))

    def test_ps_and_the_log_show_operations_but_not_what_they_hold(self):
        supervisor = self.start_supervisor(config={"admission": {"maxConcurrent": 1}})
        self.assert_ok(supervisor.run(bash("exit 3")), exitCode=3)
        supervisor.run(failed := bash("echo secret; while :; do :; done", timeoutMs=100))
        supervisor.run(denied := exec_argv(["/usr/bin/secret"], org="other"))
        calls = [supervisor.submit(running := exec_argv(SLEEP))]
        calls.append(supervisor.submit(queued := exec_argv(SLEEP, org="other"), until="queued"))
        wait_for(lambda: supervisor.get(OPS).json["operations"][0]["memoryBytes"], "its usage")

        listed = json.loads(supervisor.cli("ps", "--development", "--json").stdout)
        states = [(op["id"], op["state"]) for op in listed["operations"]]
        self.assertEqual(states, [(running["id"], "running"), (queued["id"], "queued")])
        failures = [(op["id"], op["status"]) for op in listed["failures"]]
        self.assertEqual(failures, [(denied["id"], "denied"), (failed["id"], "timeout")])
        table = supervisor.cli("ps", "--development", "--org", ORG).stdout
        self.assertEqual(rows(table)[1][2:4], [running["id"], "running"])
        self.assertEqual(rows(table)[-1][2:4], [failed["id"], "timeout"])
        self.assertNotIn("other", table)

        lines = [line for line in supervisor.log().splitlines() if "an operation failed" in line]
        for line, sent in zip(lines, (failed, denied), strict=True):
            self.assertIn(sent["id"], line)
        self.assertNotIn("secret", supervisor.log() + json.dumps(listed))
        for sent, call in zip((queued, running), reversed(calls), strict=True):
            supervisor.cancel(sent)
            call.result()

    def test_an_org_that_keeps_failing_hides_no_other_orgs_failure(self):
        quiet, noisy = fresh("org"), fresh("org")
        self.supervisor.run(bash("true", org=quiet, profile="none"))
        for _ in range(105):
            self.supervisor.run(bash("true", org=noisy, profile="none"))
        counts = [
            len(self.supervisor.get(f"{OPS}?org={o}").json["failures"]) for o in (quiet, noisy)
        ]
        self.assertEqual(counts, [1, 100])


@host_only
class ThroughAGateway(Scenario):
    def setUp(self):
        self.org = fresh("org")
        orgs = {self.org: {"storeMaxBytes": MIB}}
        self.site, self.worker, self.other = open_site(self, self.supervisor, {"orgs": orgs})
        self.own = self.other.as_holder_of(self.site.new_token(self.org))

    def test_a_token_sees_its_own_org_alone(self):
        self.other.upload("theirs", "a", b"a")
        self.other.post(bash("while :; do :; done", timeoutMs=50)).expect(408)
        self.own.upload("ours", "a", b"a", self.org)
        self.own.post(sent := bash("while :; do :; done", timeoutMs=50, org=self.org)).expect(408)
        self.assertEqual(names(self.own.get(RUNS).expect(200).json), [f"{self.org}/ours"])
        self.assertEqual(self.own.get(f"{RUNS}?after=0").json, self.own.get(RUNS).json)
        self.assertEqual([op["id"] for op in self.own.get(OPS).json["failures"]], [sent["id"]])
        for route in (RUNS, OPS):
            self.assert_refused(self.own.get(f"{route}?org={ORG}"), 403, "forbidden")

    def test_queries_nodes_and_expiry_pass_through(self):
        run = run_path("run", self.org)
        self.own.request("PUT", f"{run}/artifacts/a%20b/file?mode=384&modifiedNs=5", b"x").expect(
            200
        )
        self.own.request("PUT", f"{run}/artifacts/a%20b/link?kind=symlink", b"file").expect(200)
        self.own.request("PUT", f"{run}/artifacts/beside?kind=folder").expect(200)
        listed = self.own.get(f"{run}/artifacts?path=a%20b").expect(200).json
        (file,), links = listed["artifacts"], [n for n in listed["nodes"] if n["path"] != "a b"]
        self.assert_result(file, path="a b/file", mode=384, modifiedNs="5")
        self.assertEqual([(n["path"], n["target"]) for n in links], [("a b/link", "file")])
        self.assert_refused(
            self.own.request("PUT", f"{run}/artifacts/x?a=b"), 400, "invalid_request"
        )
        self.own.request("PUT", f"{run}/expiry", {"seconds": 600}).expect(200)
        self.assertTrue(self.own.get(RUNS).json["runs"][0]["expiresAt"])

    def test_room_freed_on_the_host_is_found_behind_many_lasting_runs(self):
        for number in range(40):
            self.own.upload(f"lasting-{number}", "a", b"a", self.org)
        self.own.upload("big", "a", big := bytes(MIB * 2 // 3), self.org)
        self.supervisor.request("DELETE", run_path("big", self.org)).expect(200)
        self.own.upload("next", "a", big, self.org)
        refused = self.own.artifact("PUT", "more", "a", big, self.org)
        self.assertIn("runs", self.assert_refused(refused, 429, "org_limit")["message"])
        self.assertNotIn("Retry-After", refused.headers)
