"""A run's artifacts: their routes, and how operations read and add to them."""

import base64
import hashlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from harness import (
    MIB,
    Scenario,
    artifact_read,
    artifact_write,
    bash,
    exec_argv,
    fresh,
    guest_only,
    host_only,
    python,
    run_path,
    wait_for,
)


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def paths(entries):
    return [entry["path"] for entry in entries]


@host_only
class Routes(Scenario):
    def test_a_file_goes_in_comes_out_and_is_deleted(self):
        api, run, content = self.supervisor, fresh("run"), bytes(range(256)) * 5000
        for path, body in {"dir/größe 100% ?#+.bin": content, "empty": b""}.items():
            entry = {"path": path, "bytes": len(body), "hash": digest(body), "executable": False}
            self.assertEqual(api.artifact("PUT", run, path, body).expect(200).json, entry)
            self.assertEqual(api.artifacts(run), [entry])
            usage = api.get(f"{run_path(run)}/usage").json
            self.assertEqual(usage, {"bytes": len(body), "files": 1})
            answer = api.artifact("GET", run, path).expect(200)
            self.assertEqual(answer.body, body)
            self.assertEqual(answer.headers["ETag"], f'"{digest(body)}"')
            self.assertEqual(answer.headers["Content-Length"], str(len(body)))
            self.assertEqual(api.artifact("DELETE", run, path).expect(200).json, {})
            for method in ("GET", "DELETE"):
                self.assert_refused(api.artifact(method, run, path), 404, "not_found")

    def test_bad_uploads_are_refused_and_change_nothing(self):
        api, run = self.supervisor, fresh("run")
        api.upload(run, "dir/file", b"old")
        for path in ("dir", "dir/file/below", ".logs/op/forged"):
            self.assert_refused(
                api.artifact("PUT", run, path, b"x"), 400, "invalid_request", "path"
            )
        route = f"{run_path(run)}/artifacts/dir/file"
        answer = api.request("PUT", f"{route}?executable=yes", b"x")
        self.assert_refused(answer, 400, "invalid_request", "executable")
        connection = api.send("PUT", route, b"half", {"Content-Length": "8"})
        self.addCleanup(connection.close)
        connection.sock.shutdown(1)
        self.assertEqual(connection.getresponse().status, 400)
        self.assertEqual(api.download(run, "dir/file"), b"old")
        self.assertEqual(paths(api.artifacts(run)), ["dir/file"])

    def test_deleting_a_run_spares_its_namesakes(self):
        api, run = self.supervisor, fresh("run")
        for org, name in (("one", run), ("two", run), ("one", f"{run}x")):
            api.upload(name, "file", b"x", org)
        for _ in range(2):
            self.assertEqual(api.request("DELETE", run_path(run, "one")).expect(200).json, {})
        self.assertEqual(api.artifacts(run, "one"), [])
        self.assertEqual(api.download(run, "file", "two"), b"x")
        self.assertEqual(api.download(f"{run}x", "file", "one"), b"x")

    def test_a_large_file_is_streamed_both_ways(self):
        api, run, before = self.supervisor, fresh("run"), self.supervisor.memory_bytes()
        most = before

        def pieces():
            nonlocal most
            for number in range(100):
                yield bytes([number]) * MIB
                most = max(most, api.memory_bytes())

        stored = api.artifact("PUT", run, "large", pieces()).expect(200).json
        connection, hasher = api.send("GET", f"{run_path(run)}/artifacts/large"), hashlib.sha256()
        self.addCleanup(connection.close)
        answer = connection.getresponse()
        while piece := answer.read(MIB):
            hasher.update(piece)
            most = max(most, api.memory_bytes())
        self.assert_result(stored, bytes=100 * MIB, hash=f"sha256:{hasher.hexdigest()}")
        self.assertLess(most - before, 20 * MIB)
        api.request("DELETE", run_path(run)).expect(200)


@host_only
class Limits(Scenario):
    settings = {"config": {"store": {"runMaxBytes": MIB, "runMaxFiles": 3}}}

    def test_too_many_bytes_are_refused_whether_declared_or_not(self):
        api, run = self.supervisor, fresh("run")
        route = f"{run_path(run)}/artifacts/file"
        unsent = {"Content-Length": str(1 << 40), "Expect": "100-continue"}
        for body, headers in (
            (None, unsent),
            (bytes(MIB + 1), None),
            (iter([bytes(MIB)] * 8), None),
        ):
            error = self.assert_refused(api.request("PUT", route, body, headers), 507, "store_full")
            self.assertIn("runMaxBytes", error["message"])
        for _ in range(2):  # the file that is replaced makes room
            api.upload(run, "file", bytes(MIB))

    def test_uploads_at_once_cannot_pass_the_limit_together(self):
        api, run = self.supervisor, fresh("run")
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda name: api.artifact("PUT", run, name, b"x"), "abcdefgh")
        self.assertEqual(sorted(answer.status for answer in answers), [200] * 3 + [507] * 5)

    def test_logs_that_do_not_fit_are_skipped_and_change_no_status(self):
        api, run = self.supervisor, fresh("run")
        api.upload(run, "file", b"x")
        result = self.run_ok(bash("for n in 1 2 3; do : >../logs/$n; done", run=run))
        self.assertEqual((len(result["artifacts"]), len(result["payload"]["skipped"])), (2, 1))
        api.artifact("DELETE", run, "file").expect(200)
        result = self.run_ok(bash(": >made; : >../logs/late", run=run, id="op"))
        self.assertEqual(paths(result["artifacts"]), ["made"])
        self.assertEqual(paths(result["payload"]["skipped"]), [".logs/op/late"])

    def test_a_full_run_takes_the_streams_and_then_all_outputs_that_fit(self):
        api, run = self.supervisor, fresh("run")
        result = api.run(bash("echo 1; : >a; : >b; : >c", run=run, stdoutTo="out"))
        self.assert_result(result, status="error", reason="store_full")
        self.assertIn("runMaxFiles", result["message"])
        self.assertEqual(paths(result["artifacts"]), ["a", "b", "out"])
        self.assertEqual(api.artifacts(run), result["artifacts"])
        [left] = result["payload"]["skipped"]
        self.assert_result(left, path="c", reason="store_full")

    def test_a_file_that_is_too_large_costs_no_other_its_place(self):
        code = "open('large', 'w').write('x' * (2 << 20)); open('small', 'w').write('x')"
        result = self.supervisor.run(python(code))
        self.assert_result(result, reason="store_full")
        self.assertEqual(paths(result["artifacts"]), ["small"])
        self.assertEqual(paths(result["payload"]["skipped"]), ["large"])

    def test_partial_outputs_that_do_not_fit_change_no_status(self):
        api = self.supervisor
        request = bash(": >a; : >b; : >c; : >d; sleep 300", allow=["sleep"])
        answer = api.submit(request)
        api.wait_for_program("sleep")
        api.cancel(request)
        result = answer.result()
        self.assert_result(result, status="cancelled")
        self.assertEqual((len(result["artifacts"]), len(result["payload"]["skipped"])), (3, 1))


@guest_only
class FullDisk(Scenario):
    def test_the_store_leaves_room_for_workspaces_and_a_deletion_needs_none(self):
        disk = self.disk(320 * MIB)
        api = self.start_supervisor(disk=disk)
        api.upload("old", "file", bytes(MIB))
        filler = self.enterContext((disk / "filler").open("wb"))
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - 20 * MIB)
        self.assert_refused(api.artifact("PUT", "run", "file", b"x"), 507, "store_full")
        self.assert_result(api.run(bash(": >made")), reason="store_full")
        self.assert_result(api.run(bash(":", state=True)), reason="store_full")
        self.assert_ok(api.run(bash("echo 1 >/tmp/f; echo 2")), stdout="2\n")
        for step in (MIB, 4096):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(filler.fileno(), filler.seek(0, os.SEEK_END), step)
        api.request("DELETE", run_path("old")).expect(200)
        filler.truncate(0)
        api.upload("run", "file", b"x")


class Lifetime(Scenario):
    @host_only
    def test_a_run_expires(self):
        api = self.start_supervisor(config={"store": {"expireSeconds": 1}})
        api.upload("run", "file", b"x")
        wait_for(lambda: api.artifacts("run") == [], "the run to expire")
        wait_for(lambda: not os.listdir(api.root / "store/blobs"), "its file to go")

    def test_a_sigkill_keeps_what_was_acknowledged_and_nothing_else(self):
        api = self.start_supervisor()
        api.upload("run", "uploaded", b"1")
        self.assert_ok(api.run(bash("for n in made {1..40}; do printf 2 >$n; done", run="run")))
        route = f"{run_path('run')}/artifacts/uploaded"
        self.addCleanup(api.send("PUT", route, b"half", {"Content-Length": "8"}).close)

        def files(folder):
            return os.listdir(api.root / "store" / folder)

        wait_for(lambda: files("staging"), "the upload to start")
        api.stop(signal.SIGKILL)
        api.start()
        self.assertEqual([api.download("run", path) for path in ("uploaded", "made")], [b"1", b"2"])
        self.assertEqual((len(files("blobs")), files("staging")), (42, []))


class Operations(Scenario):
    def test_inputs_come_as_files_folders_and_from_another_run_and_cannot_change(self):
        api, run, shared = self.supervisor, fresh("run"), fresh("run")
        for name in ("set/a", "set/deep/b", "settle"):
            api.upload(run, name, name.encode())
        api.upload(shared, "data", b"shared")
        inputs = ["set", {"path": "data", "run": shared, "as": "x/y"}]
        script = "cd ../input; find . -type f | sort; cat x/y; echo >>x/y || chmod +w x/y || rm x/y"
        tools = ["find", "sort", "cat", "chmod", "rm"]
        result = api.run(bash(script, allow=tools, run=run, inputs=inputs))
        self.assert_ok(result, exitCode=1, stdout="./set/a\n./set/deep/b\n./x/y\nshared")
        self.assertEqual(result["stderr"].count("Read-only file system"), 2, result["stderr"])
        self.assertEqual(api.download(shared, "data"), b"shared")

    def test_a_fifo_and_forged_logs_are_skipped_and_a_link_is_not_followed(self):
        script = """mkdir -p shut .logs; echo x >shut/f; echo x >tool; echo x >.logs/forged
                    chmod 4755 tool; chmod 0 shut/f shut; ln -s /usr/bin/ls link; mkfifo fifo"""
        result = self.run_ok(bash(script, allow=["mkdir", "chmod", "ln", "mkfifo"]))
        executable = {entry["path"]: entry["executable"] for entry in result["artifacts"]}
        self.assertEqual(executable, {"shut/f": False, "tool": True})
        self.assertEqual(paths(result["payload"]["skipped"]), [".logs", "fifo"])
        self.assertEqual(result["artifacts"][1]["mode"], 0o755)
        self.assert_result(result["payload"]["nodes"][0], path="link", target="/usr/bin/ls")

    @host_only
    def test_outputs_narrow_what_is_collected(self):
        script = "mkdir d; : >a; : >b; : >d/c"
        result = self.run_ok(bash(script, allow=["mkdir"], outputs=["d", "a", "typo"]))
        self.assertEqual(paths(result["artifacts"]), ["a", "d/c"])
        self.assertEqual(paths(result["payload"]["skipped"]), ["typo"])
        self.run_ok(bash(script, allow=["mkdir"], outputs=[]), artifacts=[])

    @host_only
    def test_an_output_replaces_a_file_or_a_folder_but_a_write_does_not(self):
        api, run = self.supervisor, fresh("run")
        for name in ("was-folder/deep/file", "was-file", "merged/old"):
            api.upload(run, name, b"x")
        script = "mkdir was-file merged; : >was-file/new; : >was-folder; : >merged/new"
        self.run_ok(bash(script, allow=["mkdir"], run=run))
        expected = ["merged/new", "merged/old", "was-file/new", "was-folder"]
        self.assertEqual(paths(api.artifacts(run)), expected)
        result = api.run(artifact_write("merged", "x", run=run))
        self.assert_result(result, status="error", reason="handler_failed")
        self.assertIn("both a file and a folder", result["message"])
        self.assertEqual(paths(api.artifacts(run)), expected)

    @host_only
    def test_an_output_in_the_way_of_a_stream_is_kept_aside(self):
        for stream, script, aside in (
            ("out/log", "echo mine >out", "out"),
            ("out", "echo mine >out", "out"),
            ("out", "mkdir out; echo mine >out/a", "out/a"),
        ):
            api, run = self.supervisor, fresh("run")
            script += "; : >other; echo stream"
            result = self.run_ok(bash(script, allow=["mkdir"], run=run, id="op", stdoutTo=stream))
            self.assertEqual(paths(result["artifacts"]), [f".partial/op/{aside}", "other", stream])
            [conflict] = result["payload"]["skipped"]
            self.assert_result(conflict, path="out", reason="conflict")
            self.assertEqual(api.download(run, stream), b"stream\n")
            self.assertEqual(api.download(run, f".partial/op/{aside}"), b"mine\n")

    @host_only
    def test_a_timeout_keeps_its_outputs_apart_from_those_of_a_good_ending(self):
        api, run = self.supervisor, fresh("run")
        self.run_ok(bash("echo good >ckpt", run=run))
        script = "echo late >ckpt; mkdir empty; sleep 300"
        request = bash(script, allow=["mkdir", "sleep"], run=run, id="op", timeoutMs=2000)
        result = api.run(request)
        self.assert_result(result, status="timeout")
        self.assertEqual(paths(result["artifacts"]), [".partial/op/ckpt"])
        self.assertEqual(paths(result["payload"]["nodes"]), [".partial/op/empty"])
        self.assertEqual(api.download(run, ".partial/op/ckpt"), b"late\n")
        self.assertEqual(api.download(run, "ckpt"), b"good\n")

    @host_only
    def test_a_missing_input_is_denied_by_name(self):
        result = self.supervisor.run(exec_argv(["true"], inputs=["typo.csv"]))
        self.assert_result(result, status="denied", reason="artifact_not_found")
        self.assertIn("typo.csv", result["message"])

    @host_only
    def test_a_long_list_is_whole_and_sorted(self):
        run, names = fresh("run"), sorted(map(str, range(1200)))
        result = self.run_ok(python("for n in range(1200): open(str(n), 'w')", run=run))
        self.assertEqual(paths(result["artifacts"]), names)
        self.assertEqual(self.supervisor.artifacts(run), result["artifacts"])

    @host_only
    def test_a_write_too_deep_to_collect_fails(self):
        result = self.supervisor.run(artifact_write("d/" * 129 + "file", "x"))
        self.assert_result(result, status="error", reason="handler_failed")
        self.assertIn("128 folders deep", result["message"])

    def test_the_artifact_operations(self):
        run, content = fresh("run"), b"\xff0123456789"
        encoded = base64.b64encode(content).decode()
        written = self.run_ok(artifact_write("dir/file", encoded, encoding="base64", run=run))
        self.assertEqual(written["payload"], {"path": "dir/file", "bytes": 11})
        self.assertEqual(self.supervisor.download(run, "dir/file"), content)
        for window, expected in (
            ({}, encoded),
            ({"offset": 3, "length": 2}, "23"),
            ({"offset": 99}, ""),
        ):
            read = self.run_ok(artifact_read("dir/file", run=run, **window))
            self.assert_result(read["payload"], content=expected, size=11)
