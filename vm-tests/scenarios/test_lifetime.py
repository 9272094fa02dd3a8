"""How long a run's files last: expiry, staging, deletion, and a root from an earlier release."""

import hashlib
import shutil
import sqlite3
from contextlib import closing

from harness import Scenario, bash, exec_argv, fresh, host_only, machine, run_path, wait_for

NOTHING = {"bytes": 0, "files": 0}
RELEASED = machine.TESTS / "cases/released-root"


def usage(api, run):
    return api.get(f"{run_path(run)}/usage").expect(200).json


def put(api, run, path_and_query):
    api.request("PUT", f"{run_path(run)}/{path_and_query}", b"x").expect(200)


def set_expiry(api, run, body):
    return api.request("PUT", f"{run_path(run)}/expiry", body)


@host_only
class Expiry(Scenario):
    def test_only_a_run_that_asked_for_it_expires(self):
        api = self.supervisor
        kept, cleared, *expiring = runs = [fresh("run") for _ in range(6)]
        for run in runs:
            put(api, run, "artifacts/a")
            put(api, run, "state/a")
        for seconds in (2, None):
            self.assertEqual(set_expiry(api, cleared, {"seconds": seconds}).expect(200).json, {})
        set_expiry(api, expiring[0], {"seconds": 2}).expect(200)
        put(api, expiring[1], "artifacts/b?runExpireSeconds=1")
        put(api, expiring[2], "state/b?runExpireSeconds=1")
        self.run_ok(bash(":", run=expiring[3]) | {"runExpireSeconds": 1})
        wait_for(lambda: all(usage(api, run) == NOTHING for run in expiring), "the runs to expire")
        self.assertEqual([usage(api, run)["files"] for run in (kept, cleared)], [2, 2])

    def test_a_bad_expiry_is_refused(self):
        for body in ({}, {"seconds": 0}, {"seconds": "1"}, {"seconds": 1 << 40}):
            answer = set_expiry(self.supervisor, fresh("run"), body)
            self.assert_refused(answer, 400, "invalid_request", "seconds")


@host_only
class Staging(Scenario):
    def test_a_staged_file_is_unlisted_and_goes_with_its_operation_however_that_ends(self):
        api, run = self.supervisor, fresh("run")
        for name in ("ok", "denied", "incomplete"):
            put(api, run, f"artifacts/.staged/{name}?stagedFor={name}")
        self.assertEqual((api.artifacts(run), usage(api, run)["files"]), ([], 3))

        def cat(name, **fields):
            return exec_argv(["cat"], run=run, id=name, **{"stdinFrom": f".staged/{name}"} | fields)

        self.run_ok(first := cat("ok"), stdout="x")
        self.assertEqual(usage(api, run)["files"], 2)
        put(api, run, "artifacts/.staged/ok?stagedFor=ok")
        self.assert_ok(api.run(first), stdout="x")
        self.assert_result(api.run(cat("other", stdinFrom=".staged/denied")), status="denied")
        self.assert_result(api.run(cat("denied", profile="typo")), reason="unknown_profile")
        self.assert_result(api.run(cat("incomplete", inputs=["typo"])), status="denied")
        wait_for(lambda: usage(api, run) == NOTHING, "the staged files to go")

    def test_no_output_takes_the_place_of_the_staging_folder(self):
        run = fresh("run")
        self.run_ok(bash("echo >.staged", run=run, id="op"))
        put(self.supervisor, run, "artifacts/.staged/next/stdin?stagedFor=next")
        self.assertEqual(self.supervisor.download(run, ".partial/op/.staged"), b"\n")


@host_only
class Deletion(Scenario):
    def test_a_run_is_not_deleted_while_an_operation_is_running_or_queued(self):
        api = self.start_supervisor(config={"admission": {"maxConcurrent": 1}})
        requests = [exec_argv(["sleep", "300"], run=run) for run in ("running", "queued")]
        answers = [api.submit(request, until=request["runId"]) for request in requests]
        for request, answer in reversed(list(zip(requests, answers, strict=True))):
            run = request["runId"]
            api.upload(run, "a", b"kept")
            self.assert_refused(api.request("DELETE", run_path(run)), 409, "run_busy")
            self.assertEqual(api.download(run, "a"), b"kept")
            api.cancel(request)
            self.assert_result(answer.result(), status="cancelled")
            api.request("DELETE", run_path(run)).expect(200)
            self.assertEqual(usage(api, run), NOTHING)


@host_only
class ReleasedRoot(Scenario):
    def test_it_opens_whole_however_long_it_lay_unused(self):
        api = self.new_supervisor()
        shutil.copytree(RELEASED / "root", api.root)
        (api.root / "development.key").chmod(0o600)
        with closing(sqlite3.connect(api.root / "store/index.sqlite")) as index:
            index.executescript((RELEASED / "index.sql").read_text())
            index.executescript("UPDATE runs SET used_ms = 1; UPDATE states SET used_ms = 1")
        contents = {
            ".logs/op_1/log": "logged\n",
            "data/it's größe.txt": "text\n",
            "data/sales.csv": "region,total\nnorth,3\n",
            "out/result": "made\n",
            "printed": "printed\n",
            "tool": "#!/bin/sh\necho tool\n",
        }
        api.start().stop()
        api.start()

        [key] = api.get("/v1/sandbox/keys").json["keys"]
        self.assertEqual(key["publicKey"], (RELEASED / "root/development.pub").read_text())
        for entry, (path, text) in zip(api.artifacts("report"), contents.items(), strict=True):
            digest = f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
            described = {"path": path, "bytes": len(text), "hash": digest}
            self.assertEqual(entry, described | {"executable": path == "tool"})
            self.assertEqual(api.download("report", path).decode(), text)
        self.assertEqual(api.download("report", "data/sales.csv", "other"), b"another org\n")

        script = "cd ../input; bash tool && cat data/* out/* ../state/notes >../output/printed"
        inputs = ["data", "out", "tool"]
        self.assert_ok(
            api.run(bash(script, allow=["cat"], run="report", inputs=inputs, state=True)),
            stdout="tool\n",
        )
        self.assertEqual(
            api.download("report", "printed"), b"text\nregion,total\nnorth,3\nmade\nkept\n"
        )
        alone = exec_argv(["cat", "../state/notes"], run="only-state", state=True)
        self.assert_ok(api.run(alone), stdout="alone\n")

        for run, org in (("report", "org_test"), ("only-state", "org_test"), ("report", "other")):
            api.request("DELETE", run_path(run, org)).expect(200)
        self.assertEqual(
            [*(api.root / "store/blobs").iterdir(), *(api.root / "state").iterdir()], []
        )
