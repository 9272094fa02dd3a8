"""Gateway, worker and a real supervisor, in development mode."""

import json
import signal

from harness import (
    MIB,
    OPS,
    ORG,
    Api,
    Scenario,
    artifact_read,
    bash,
    cli,
    exec_argv,
    fresh,
    host_only,
    in_background,
    kernel,
    machine,
    needs,
    run_path,
    wait_for,
)
from harness.servers import certificate
from harness.site import Site, assert_statuses_map, open_site

SLEEP = ["sleep", "600"]


def peak_bytes(server):
    return int(kernel.process(server.service.pid).status()["VmHWM"].split()[0]) << 10


@host_only
class Worker(Scenario):
    def setUp(self):
        self.site = Site(self, self.supervisor.manifest)

    def test_it_forwards_for_its_token_alone(self):
        worker = self.site.start_worker(self.supervisor, "--name", "host-a")
        response = worker.post(bash("echo hi")).expect(200)
        self.assert_ok(response.json, stdout="hi\n")
        self.assertEqual(response.headers["X-Sandbox-Host"], "host-a")
        self.assertEqual(worker.run(bash("true", profile="none"))["status"], "denied")
        self.assertIn(b"sandbox_", worker.get("/metrics").expect(200).body)
        self.assertTrue(worker.health()["checks"])
        self.assert_refused(worker.post(bash("true") | {"env": {}}), 400, "invalid_request", "env")
        self.assert_refused(worker.post(b" " * (8 * MIB + 1)), 413, "too_large")

        stored_hash = (self.site.control / "worker-token.sha256").read_text().strip()
        for stranger in [
            Api(worker.port),
            *map(worker.as_holder_of, (self.site.token, stored_hash)),
        ]:
            self.assert_refused(stranger.post(sent := bash("true")), 401, "unauthorized")
            self.assert_refused(stranger.get("/v1/sandbox/health"), 401, "unauthorized")
            self.assertIsNone(self.supervisor.state(sent))
        self.assertEqual(Api(worker.port).get("/ready").body, b"DEVELOPMENT\n")

    def test_it_runs_nothing_meant_for_another_host_or_another_build(self):
        worker = self.site.start_worker(self.supervisor, "--name", "host-a")
        for header, code in [
            ({"X-Sandbox-Host": "host-b"}, "run_host_unavailable"),
            ({"X-Sandbox-Records": "0123456789abcdef"}, "cutover_missing"),
        ]:
            self.assert_refused(
                worker.request("POST", OPS, sent := bash("true"), header), 503, code
            )
            self.assertIsNone(self.supervisor.state(sent))

    def test_with_the_supervisor_away_it_answers_503_and_then_recovers(self):
        supervisor = self.start_supervisor()
        worker = self.site.start_worker(supervisor)
        worker.run(bash("true"))
        supervisor.stop()
        self.assert_refused(worker.post(bash("true")), 503, "host_not_ready")
        self.assertEqual(worker.get("/v1/sandbox/health").expect(503).json["status"], "NO_GO")
        supervisor.start()
        self.assert_ok(worker.run(bash("true")))

    @needs("openssl")
    def test_tls_from_the_command_line_to_the_sandbox(self):
        cert, key = certificate(self.folder())
        self.site.configure(gateway={"workerCa": cert, "tlsCert": cert, "tlsKey": key})
        worker = self.site.start_worker(self.supervisor, "--tls-cert", cert, "--tls-key", key)
        gateway = self.site.start_gateway(f"https://127.0.0.1:{worker.port}", "--development")
        run = ["run", "--url", f"https://127.0.0.1:{gateway.port}", "--org", ORG, "--development"]
        run += ["--token-file", self.site.file(self.site.token)]
        run += ["--public-key", self.site.control / "trusted-keys.pem"]
        done = cli(*run, "--ca-file", cert, "--", "echo", "hi")
        self.assertEqual((done.returncode, done.stdout), (0, "hi\n"), done.stderr)
        stranger = certificate(self.folder())[0]
        self.assertIn("certificate", cli(*run, "--ca-file", stranger, "--", "true").stderr)


@host_only
class Gateway(Scenario):
    def setUp(self):
        self.site, self.worker, self.gateway = open_site(self, self.supervisor)

    def test_each_status_has_its_code_and_its_event(self):
        assert_statuses_map(self, self.gateway, self.supervisor)

    def test_what_the_manifest_lacks_is_refused_and_recorded_without_a_dispatch(self):
        for sent, reason in [
            (bash("true") | {"op": "shell", "args": {}}, "unknown_op"),
            (exec_argv(["/opt/tool"]), "executable_not_allowed"),
        ]:
            error = self.assert_refused(self.gateway.post(sent), 403, "denied")
            self.assertIn(reason, error["message"])
            self.assert_result(self.gateway.events(sent)[-1], reason=reason, dispatched=False)
            self.assertEqual(self.gateway.trail(sent), ["requested", "blocked"])
            self.assertIsNone(self.supervisor.state(sent))

    def test_files_and_state_pass_through_with_bounded_memory(self):
        gateway, run, name = self.gateway, fresh("run"), "a b/ü%2F?.bin"
        before = [peak_bytes(gateway), peak_bytes(self.worker)]
        gateway.upload(run, name, content := bytes(range(256)) * (64 * MIB // 256))
        self.assertEqual(gateway.download(run, name), content)
        for server, was in zip((gateway, self.worker), before, strict=True):
            self.assertLess(peak_bytes(server) - was, 16 * MIB)
        self.assertEqual([found["path"] for found in gateway.artifacts(run)], [name])

        stored = gateway.request("PUT", f"{run_path(run)}/state/in?executable=true", b"hi")
        self.assertTrue(stored.expect(200).json["executable"])
        script = "cd /workspace/state; echo $(<in) > out"
        self.assert_ok(gateway.run(bash(script, run=run, state=True)))
        self.assertEqual(gateway.get(f"{run_path(run)}/state/out").expect(200).body, b"hi\n")
        gateway.request("DELETE", run_path(run)).expect(200)
        self.assert_refused(gateway.artifact("GET", run, name), 404, "not_found")

    def test_the_first_line_arrives_at_once_and_a_cancel_ends_the_stream(self):
        lines = self.gateway.stream(sent := bash("echo first; sleep 600", allow=["sleep"]))
        self.assertEqual(next(lines), {"stream": "stdout", "data": "first\n", "encoding": "utf8"})
        self.assertEqual(self.gateway.state(sent), "running")
        self.assertEqual(self.gateway.cancel(sent), "cancelled")
        (last,) = lines
        self.assertEqual((last["error"]["code"], last["result"]["status"]), ("cancelled",) * 2)
        self.assertEqual(self.gateway.trail(sent), ["requested", "cancelled"])

    def test_a_reader_that_stalls_or_leaves_grows_nothing_and_the_end_is_recorded(self):
        before = [peak_bytes(self.gateway), peak_bytes(self.worker)]
        sent = bash("printf %030000000d 0; sleep 600", allow=["sleep"], timeoutMs=1500)
        lines = self.gateway.stream(sent)
        next(lines)
        wait_for(lambda: self.supervisor.state(sent) == "finished", "the deadline")
        lines.close()
        wait_for(lambda: self.gateway.trail(sent) == ["requested", "failed"], "the final event")
        self.assert_result(self.gateway.events(sent)[1], code="timeout")
        for server, was in zip((self.gateway, self.worker), before, strict=True):
            self.assertLess(peak_bytes(server) - was, 16 * MIB)

    def test_a_repeat_waits_for_the_first_and_survives_the_gateways_death(self):
        sent = exec_argv(SLEEP)
        first = in_background(self.gateway.post, sent)
        self.supervisor.wait_for_program("sleep")
        self.gateway.stop(signal.SIGKILL)
        self.assertIsInstance(first.exception(), OSError)
        self.gateway.start()
        repeat = in_background(self.gateway.post, sent)
        self.assertEqual(self.gateway.state(sent), "running")
        answer = self.gateway.request("POST", f"{OPS}/{sent['id']}/cancel").expect(200)
        self.assertEqual(answer.json["state"], "cancelled")
        self.assert_refused(repeat.result(), 409, "cancelled")
        self.assertEqual(self.gateway.trail(sent), ["requested", "cancelled"])
        status = self.gateway.get(f"{run_path(sent['runId'])}/ops/{sent['id']}").expect(200).json
        self.assertEqual(status["result"], repeat.result().json["result"])

    def test_a_cancel_before_its_dispatch_is_remembered(self):
        self.assertEqual(self.gateway.cancel(sent := exec_argv(SLEEP)), "unknown")
        self.assert_refused(self.gateway.post(sent), 409, "cancelled")

    def test_sigterm_waits_for_an_operation_whose_caller_has_left(self):
        connection = self.gateway.send("POST", OPS, sent := exec_argv(SLEEP))
        self.supervisor.wait_for_program("sleep")
        connection.close()
        self.gateway.service.signal(signal.SIGTERM)
        wait_for(lambda: not self.gateway.listening(), "the port to close")
        self.supervisor.cancel(sent)
        self.assertEqual(self.gateway.service.wait(), 0)
        self.assertEqual(
            json.loads(self.site.must("ledger", "show", sent["id"]))[1]["code"], "cancelled"
        )

    def test_without_a_worker_the_failure_is_recorded_and_may_be_retried(self):
        self.worker.stop(signal.SIGTERM)
        self.assert_refused(self.gateway.post(sent := bash("true")), 502, "worker_unavailable")
        self.assertEqual(self.gateway.trail(sent), ["requested", "failed"])
        self.worker.start()
        self.assert_ok(self.gateway.run(sent))


@host_only
class HostLimits(Scenario):
    settings = {
        "config": {"store": {"runMaxBytes": MIB}},
        "profiles": {"default": {"limits": {"streamMaxBytes": 100_000}}},
    }

    def test_a_hosts_refusal_reaches_a_caller_who_is_still_sending(self):
        _, _, gateway = open_site(self, self.supervisor)
        for body in (b"x" * 20 * MIB, iter([b"x" * MIB] * 20)):
            self.assert_refused(gateway.artifact("PUT", "r", "big", body), 507, "store_full")

    def test_a_capped_stream_verifies_whether_it_is_cut_or_killed(self):
        _, _, gateway = open_site(self, self.supervisor)
        flood = r"printf '\xff%300000s'; printf %300000s >&2"
        *chunks, last = gateway.stream(sent := bash(flood, onOutputCap="truncate"))
        self.assertTrue(chunks)
        self.assert_ok(last["result"], truncated=True)
        self.assertEqual(gateway.run(sent) | {"stdout": None, "stderr": None}, last["result"])
        *_, last = gateway.stream(bash(flood))
        self.assertEqual(last["result"]["reason"], "output_cap_exceeded")


@host_only
class Tenants(Scenario):
    def setUp(self):
        greedy = {"maxConcurrent": 2, "storeMaxBytes": MIB}
        orgs = {"greedy": greedy, ORG: {"profiles": ["default", "roomy"]}}
        self.site, self.worker, self.victim = open_site(self, self.supervisor, {"orgs": orgs})
        self.greedy = self.victim.as_holder_of(self.site.new_token("greedy"))

    def test_nothing_of_another_orgs_can_be_reached(self):
        victim, greedy, run = self.victim, self.greedy, fresh("run")
        victim.upload(run, "private", b"private")
        running = in_background(victim.post, sent := exec_argv(SLEEP, run=run))
        self.supervisor.wait_for_program("sleep")
        own, theirs = run_path(run, "greedy"), run_path(run)

        self.assert_refused(greedy.post(bash("true", run=run)), 403, "forbidden")
        scope = {"orgId": ORG, "runId": run}
        self.assert_refused(
            greedy.request("POST", f"{OPS}/{sent['id']}/cancel", scope), 403, "forbidden"
        )
        files = [
            (method, f"/{folder}/private")
            for method in ("GET", "PUT", "DELETE")
            for folder in ("artifacts", "state")
        ]
        lists = [
            ("GET", tail)
            for tail in ("/artifacts", "/state", "/usage", "/events", f"/ops/{sent['id']}")
        ]
        for method, tail in [*files, *lists, ("DELETE", "")]:
            refused = greedy.request(method, theirs + tail)
            self.assert_refused(refused, 403, "forbidden")
            self.assertEqual(
                refused.body, greedy.request(method, run_path(run, "nobody") + tail).body
            )
        for up in ("../../..", "%2E%2E/%2E%2E/%2E%2E", "..%2F..%2F.."):
            greedy.get(f"{own}/artifacts/{up}/{ORG}/{run}/artifacts/private").expect(400)
        borrowed = bash("true", org="greedy", inputs=[{"path": "private", "run": run}])
        self.assertEqual(
            greedy.post(borrowed).expect(403).json["result"]["reason"], "artifact_not_found"
        )

        # The same ids in its own org tell it nothing, and stop nothing.
        for body in (None, {"runId": run}):
            answer = greedy.request("POST", f"{OPS}/{sent['id']}/cancel", body).expect(200)
            self.assertEqual(answer.json["state"], "unknown")
        self.assert_refused(greedy.get(f"{own}/ops/{sent['id']}"), 404, "not_found")
        self.assertEqual(greedy.get(f"{own}/events").json["events"], [])
        self.assertEqual(victim.state(sent), "running")
        victim.cancel(sent)
        running.result().expect(409)
        self.assertEqual(victim.download(run, "private"), b"private")

    def test_ids_cannot_be_taken_or_cancelled_ahead_of_another_org(self):
        sent = bash("true")
        self.assert_ok(self.greedy.run(sent | {"orgId": "greedy"}))
        self.assert_ok(self.victim.run(sent))
        sent = bash("true")
        for body in (None, {"runId": sent["runId"]}):
            self.greedy.request("POST", f"{OPS}/{sent['id']}/cancel", body).expect(200)
        self.assert_ok(self.victim.run(sent))

    def test_profiles_health_and_metrics_are_filtered(self):
        self.assert_ok(self.victim.run(bash("true", profile="roomy")))
        for profile in ("roomy", "default+probe", "absent"):
            refused = self.greedy.post(bash("true", org="greedy", profile=profile))
            expected = f'unknown_profile: the org has no profile "{profile}"; it has default, agent'
            self.assertEqual(self.assert_refused(refused, 403, "denied")["message"], expected)
        shown = self.greedy.get("/v1/sandbox/manifest").expect(200)
        self.assertNotIn(b"roomy", shown.body)
        self.assertIn("/usr/bin/bash", shown.json["profiles"]["default"]["executables"])
        whole = self.supervisor.get("/v1/sandbox/manifest").json
        own = {name: whole["profiles"][name] for name in ("default", "agent")}
        self.assertEqual(shown.json["profiles"], own)
        self.assertEqual(set(self.greedy.health()), {"status", "proxyOnly", "development"})
        self.assert_refused(self.greedy.get("/metrics"), 403, "forbidden")

        operator = self.victim.as_holder_of(self.site.must("token", "new", "--operator").strip())
        self.assertLessEqual(
            {"ledger", "seccomp"}, {c["name"] for c in operator.health()["checks"]}
        )
        counted = b'sandbox_gateway_operations_total{org="greedy",code="denied"} 3'
        self.assertIn(counted, operator.get("/metrics").expect(200).body)
        self.assert_refused(operator.post(bash("true")), 403, "forbidden")

    def test_an_org_cannot_take_every_slot(self):
        sleepers = [exec_argv(SLEEP, org="greedy") for _ in range(2)]
        calls = [in_background(self.greedy.post, sent) for sent in sleepers]
        wait_for(lambda: all(self.supervisor.state(s) == "running" for s in sleepers), "both")
        refused = self.greedy.post(third := bash("true", org="greedy"))
        self.assert_refused(refused, 429, "org_limit")
        self.assertTrue(refused.headers["Retry-After"])
        self.assert_ok(self.victim.run(bash("true")))
        for sent, call in zip(sleepers, calls, strict=True):
            self.greedy.cancel(sent)
            call.result().expect(409)
        self.assert_ok(self.greedy.run(third))

    def test_an_org_cannot_fill_the_disk_by_any_road(self):
        greedy, big = self.greedy, b"x" * (MIB + 1)
        for body in (big, iter([big])):
            self.assert_refused(
                greedy.artifact("PUT", "r", "big", body, "greedy"), 429, "org_limit"
            )
        self.assertEqual(greedy.artifacts("r", "greedy"), [])

        fill = "printf %1100000s"
        for script, options in [
            (f"{fill} > out", {}),
            (f"{fill} > /workspace/logs/log", {}),
            (f"{fill} > /workspace/state/kept", {"state": True}),
            (fill, {"stdoutTo": "out"}),
            ("for n in {1..300}; do : > $n; done", {}),
        ]:
            with self.subTest(script):
                self.assert_ok(greedy.run(filler := bash(script, org="greedy", **options)))
                self.assert_refused(greedy.post(bash("true", org="greedy")), 429, "org_limit")
                self.assert_refused(
                    greedy.artifact("PUT", "r", "a", b"", "greedy"), 429, "org_limit"
                )
                self.assert_ok(self.victim.run(bash(script, **options)))
                greedy.post(artifact_read("none", org="greedy")).expect(403)
                greedy.request("DELETE", run_path(filler["runId"], "greedy")).expect(200)

    def test_answers_that_nobody_reads_keep_their_slots(self):
        self.supervisor.upload(run := fresh("run"), "big", b"\1" * 2 * MIB, "greedy")
        unread = []
        for _ in range(2):
            connection = self.greedy.send("POST", OPS, artifact_read("big", org="greedy", run=run))
            self.addCleanup(connection.close)
            unread.append(connection.getresponse())
        self.assert_refused(self.greedy.post(sent := bash("true", org="greedy")), 429, "org_limit")
        self.assertEqual(json.load(unread[0])["payload"]["size"], 2 * MIB)
        self.assert_ok(self.greedy.run(sent))

    def test_an_upload_in_progress_counts_those_that_finished_meanwhile(self):
        part = b"x" * (600 << 10)

        def slowly():
            yield b"x"
            wait_for(lambda: any(self.supervisor.root.rglob("staging/*")), "the upload to begin")
            self.greedy.upload(fresh("run"), "first", part, "greedy")
            yield part

        second = self.greedy.artifact("PUT", fresh("run"), "second", slowly(), "greedy")
        self.assert_refused(second, 429, "org_limit")

    def test_space_that_a_host_freed_by_itself_comes_back(self):
        self.greedy.run(filler := bash("printf %1100000s > out", org="greedy"))
        self.supervisor.request("DELETE", run_path(filler["runId"], "greedy")).expect(200)
        self.assert_ok(self.greedy.run(bash("true", org="greedy")))

    def test_a_revoked_token_stops_at_once(self):
        listed = self.site.must("token", "list").splitlines()
        self.site.must(
            "token", "revoke", next(line for line in listed if "greedy" in line).split()[0]
        )
        self.assert_refused(self.greedy.get("/v1/sandbox/keys"), 401, "unauthorized")
        self.victim.get("/v1/sandbox/keys").expect(200)


@host_only
class Release(Scenario):
    def test_results_of_a_retired_key_still_verify(self):
        supervisor = self.start_supervisor()
        site, _, gateway = open_site(self, supervisor)
        old = gateway.run(bash("true"))
        supervisor.cli("key", "rotate", "--config", supervisor.config_file, "--development")
        supervisor.stop()
        supervisor.start()
        self.assertIn(
            "not a trusted key", gateway.post(bash("true")).expect(502).json["error"]["message"]
        )
        site.trust(supervisor)
        self.assertNotEqual(
            gateway.run(bash("true"))["signature"]["keyId"], old["signature"]["keyId"]
        )
        self.assertIn("2 signatures", site.must("ledger", "verify"))

    def test_acceptance_runs_and_its_record_says_development(self):
        orgs = {ORG: {"profiles": ["default", "default+probe"]}}
        site, _, gateway = open_site(self, self.supervisor, {"orgs": orgs})
        done, record = site.accept(gateway, "--development", machine.REPO / "deploy")
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assert_result(record, passed=True, development=True)
        skipped = {found["name"] for found in record["findings"] if found["verdict"] == "skipped"}
        self.assertLessEqual(
            skipped,
            {"network proxy-only", "memory limit", "storage limit", "task limit", "allowlist"},
        )
