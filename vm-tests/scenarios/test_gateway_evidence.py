"""A production gateway in front of a worker that lies."""

import copy

from harness import MIB, Scenario, bash, host_only, needs, run_path
from harness.signing_worker import Key, digest
from harness.site import Site


def put(path, value):
    def change(result):
        *parents, last = path.split(".")
        for key in parents:
            result = result[key]
        result[last] = value

    return change


def rename_a_limit(result):
    result["limits"]["memoryMax"] = result["limits"].pop("memoryMaxBytes")


# Each lie, the rule that catches it when it is validly signed, and what the refusal names.
LIES = [
    (lambda result: result.pop("cleanup"), "shape", "cleanup"),
    (lambda result: result.pop("signal"), "shape", "signal"),
    (put("exitCode", "0"), "shape", "exitCode"),
    (rename_a_limit, "shape", "memoryMax"),
    (put("trustMe", True), "shape", "trustMe"),
    (put("status", "degraded"), "shape", "status"),
    (put("sandboxBackend", "none"), "backend", "sandboxBackend"),
    (put("sandboxBackend", "linux-bwrap-development"), "backend", "sandboxBackend"),
    (put("unenforced", ["cgroup"]), "backend", "unenforced"),
    (put("stdout", "43\n"), "content", "stdout"),
    (put("stdout", None), "content", "stdout"),
    (put("payload", {"skipped": [1]}), "content", "detailsHash"),
    (put("limits.cpuMax", "max 100000"), "limits", "cpuMax"),
    (put("limits.memoryMaxBytes", 1024 * MIB), "limits", "memoryMaxBytes"),
    (put("limits.ioMax", []), "limits", "ioMax"),
    (put("effectiveNetwork", "proxy-only"), "network", "effectiveNetwork"),
    (put("landlock.rulesetApplied", False), "landlock", "landlock"),
    (put("cleanup.processTreeReaped", False), "cleanup", "processTreeReaped"),
    (put("cleanup.workspaceTornDown", False), "cleanup", "workspaceTornDown"),
    (put("operationManifestHash", digest(b"other")), "manifest", "operationManifestHash"),
    (put("supervisorBuildId", digest(b"other")), "pin", "cutover record"),
    (put("bwrapHash", digest(b"other")), "pin", "cutover record"),
]
DENIED = {"status": "denied", "reason": "unknown_op", "eventType": "sandbox.exec.denied"}


def refusal(code, message="no"):
    return {"error": {"code": code, "message": message, "field": None}}


@host_only
@needs("openssl")
class LyingWorker(Scenario):
    def setUp(self):
        self.site = Site(self, gateway={"queueSeconds": 3600})
        self.worker = self.site.start_signing_worker()
        self.site.cut_over()
        self.gateway = self.site.start_gateway(self.worker.url)
        self.assert_ok(self.gateway.run(bash("true")), stdout="42\n")

    def assert_caught(self, answer, rule=None, names=""):
        self.worker.answer, sent = answer, bash("true")
        response = self.gateway.post(sent)
        self.assertIn(names, self.assert_refused(response, 502, "bad_evidence")["message"])
        self.assertNotIn("result", response.json)
        self.assertEqual(self.gateway.trail(sent), ["requested", "failed"])
        reason = {"reason": rule} if rule else {}
        self.assert_result(
            self.gateway.events(sent)[1], code="bad_evidence", evidence=None, **reason
        )
        return sent

    def test_each_lie_is_caught_after_signing_and_when_validly_signed(self):
        for lie, rule, names in LIES:

            def told(result, lie=lie):
                result = copy.deepcopy(result)
                lie(result)
                return result

            with self.subTest(names):
                worker = self.worker
                self.assert_caught(lambda sent, w=worker: (200, told(w.honest(sent))))
                self.assert_caught(
                    lambda sent, w=worker: (200, w.key.sign(told(w.unsigned(sent)))), rule, names
                )

    def test_a_genuine_result_of_something_else(self):
        worker = self.worker
        self.assert_caught(lambda _: (200, worker.honest(bash("true"))), "dispatch")
        other_args = {"args": {"argv": ["/usr/bin/bash"]}}
        self.assert_caught(
            lambda sent: (200, worker.honest(sent | other_args)), "dispatch", "dispatchHash"
        )

    def test_signatures(self):
        worker, stranger = self.worker, Key(self.folder())
        self.assert_caught(lambda sent: (200, stranger.sign(worker.unsigned(sent))), "key")
        self.assert_caught(lambda sent: (200, worker.unsigned(sent) | DENIED), "shape", "signature")
        self.assert_caught(lambda sent: (200, worker.honest(sent) | DENIED), "signature")
        self.assert_caught(lambda _: (403, refusal("denied")))
        self.assert_caught(lambda _: (200, b"<html>"), "shape")

        worker.answer = lambda sent: (200, worker.key.sign(worker.unsigned(sent) | DENIED))
        response = self.gateway.post(sent := bash("true"))
        self.assert_refused(response, 403, "denied")
        self.assertEqual(response.json["result"]["status"], "denied")
        self.assertEqual(self.gateway.trail(sent), ["requested", "blocked"])

    def test_nothing_unsigned_reaches_the_ledger(self):
        def padded(sent):
            result = self.worker.honest(sent)
            result["signature"]["note"] = "smuggled"
            return 200, result

        self.worker.answer = padded
        self.gateway.run(bash("true"))
        self.assertNotIn("smuggled", self.site.must("ledger", "list", "--json"))

    def test_a_key_counts_from_trust_add_until_trust_remove(self):
        newer = Key(self.folder())
        answer = self.worker.answer = lambda sent: (200, newer.sign(self.worker.unsigned(sent)))
        self.site.must("trust", "add", newer.public)
        self.assert_ok(self.gateway.run(bash("true")))
        listed = {key["keyId"] for key in self.gateway.get("/v1/sandbox/keys").json["keys"]}
        self.assertEqual(listed, {newer.id, self.worker.key.id})
        self.assertIn("2 signatures", self.site.must("ledger", "verify"))
        self.site.must("trust", "remove", newer.id)
        self.assert_caught(answer, "key")

    def test_a_lie_is_not_cured_by_a_repeat_and_a_recorded_result_cannot_be_swapped(self):
        worker = self.worker
        lied = self.assert_caught(lambda sent: (200, worker.honest(sent) | {"stdout": ""}))
        self.assert_refused(self.gateway.post(lied), 502, "bad_evidence")

        worker.answer = lambda sent: (200, worker.honest(sent))
        first = self.gateway.run(sent := bash("true"))
        worker.results[sent["id"]] = worker.key.sign(first | {"exitCode": 1})
        self.assert_refused(self.gateway.post(sent), 502, "bad_evidence")
        progress = self.gateway.get(f"{run_path(sent['runId'])}/ops/{sent['id']}")
        self.assert_refused(progress, 502, "bad_evidence")
        self.assertEqual(self.gateway.trail(sent), ["requested", "completed"])

    def test_streamed_output_is_held_to_the_result(self):
        def streams(*pieces):
            def answer(sent):
                result = self.worker.unsigned(sent)
                result |= {"stdout": None, "stderr": None, "extensions": {"streamed": True}}
                result["limits"]["stdioMaxBytes"] = 64 * MIB
                chunks = [{"stream": "stdout", "data": p, "encoding": "utf8"} for p in pieces]
                return 200, [*chunks, {"result": self.worker.key.sign(result)}]

            self.worker.answer, sent = answer, bash("true")
            return list(self.gateway.stream(sent))[-1], self.gateway.trail(sent)[-1]

        last, event = streams("4", "2\n")
        self.assertEqual((last["result"]["status"], event), ("ok", "completed"))
        for pieces in [("43\n",), ("4",), ("42\n", "more"), ()]:
            last, event = streams(*pieces)
            self.assertEqual((last["error"]["code"], event), ("bad_evidence", "failed"))
            self.assertNotIn("result", last)

    def test_a_workers_words_about_its_host_are_not_passed_on(self):
        for status, code, expected in [
            (503, "host_not_ready", (503, "host_not_ready")),
            (500, "internal", (502, "worker_unavailable")),
            (401, "unauthorized", (502, "worker_unavailable")),
        ]:
            self.worker.answer = lambda _, s=status, c=code: (s, refusal(c, "/srv/private"))
            response = self.gateway.post(bash("true"))
            self.assert_refused(response, *expected)
            self.assertNotIn(b"/srv/private", response.body)

    def test_what_an_operation_stored_counts_though_its_answer_is_lost(self):
        self.worker.answer, self.worker.usage = lambda _: None, {"bytes": 1 << 45, "files": 1}
        self.assert_refused(self.gateway.post(bash("true")), 502, "worker_unavailable")
        self.assert_refused(self.gateway.post(bash("true")), 429, "org_limit")
