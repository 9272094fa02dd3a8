"""Each row of the status table, produced for real. Nothing may remain when the result is sent."""

import hashlib
import json

from harness import (
    MIB,
    NO_POOL,
    Scenario,
    artifact_read,
    artifact_write,
    bash,
    dispatch,
    exec_argv,
    fresh,
    guest_only,
    machine,
    python,
)


def sha256(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def canonical(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


class Rows:
    """The rows that `error`s of the supervisor's own leave out: test_faults.py has those."""

    def ends(self, request, status, reason, **expected):
        result = self.supervisor.run(request)
        self.assert_verdict(result, status, reason, **expected)
        return result

    def assert_verdict(self, result, status, reason, **expected):
        event = "sandbox.exec.denied" if status == "denied" else "sandbox.exec.finished"
        self.assert_result(result, status=status, reason=reason, eventType=event, **expected)
        self.assert_cleaned_up(result)
        self.assertTrue(status == "ok" or result["message"], "a person must learn what to change")
        self.assertNotIn(str(self.supervisor.root), result["message"] or "")
        self.supervisor.assert_nothing_remains()

    def test_ok(self):
        self.ends(bash("echo out; echo err >&2; exit 3"), "ok", None, exitCode=3, stderr="err\n")

    def test_denied(self):
        true = exec_argv(["true"])
        for reason, request in [
            ("unknown_op", dispatch("format_disk")),
            ("unknown_profile", exec_argv(["true"], profile="absent")),
            ("executable_not_allowed", exec_argv(["true"]) | {"allowedExecutables": []}),
            ("executable_not_allowed", true | {"allowedExecutables": ["/usr/bin/false"]}),
            ("executable_not_allowed", exec_argv(["true"], allow=["/workspace/output/mine"])),
            ("executable_not_allowed", artifact_read("a", allow=["/usr/bin/true"])),
            ("executable_not_found", exec_argv(["no-such-program"])),
            ("network_not_permitted", artifact_read("a", network="proxy-only")),
            ("artifact_not_found", artifact_read("absent")),
            ("artifact_not_found", exec_argv(["true"], inputs=["absent"])),
        ]:
            with self.subTest(reason, args=request["args"]):
                self.ends(request, "denied", reason, exitCode=None, signal=None)

    def test_proxy_only_without_a_proxy_is_denied_and_not_downgraded(self):
        request = bash("echo ran", network="proxy-only", profile="online")
        self.ends(request, "denied", "proxy_only_unavailable", effectiveNetwork=None)

    def test_cancelled(self):
        request = exec_argv(["sleep", "600"])
        answer = self.supervisor.submit(request)
        self.supervisor.wait_for_program("sleep")
        self.assertEqual(self.supervisor.cancel(request), "cancelled")
        self.assert_verdict(answer.result(), "cancelled", "cancelled", exitCode=None)

    def test_timeout(self):
        script = "trap '' TERM; setsid sleep 600 & sleep 600"
        request = bash(script, allow=["sleep", "setsid"], timeoutMs=1500)
        result = self.ends(request, "timeout", "timeout", exitCode=None)
        self.assertGreaterEqual(result["durationMs"], 1500)

    def test_cpu_time(self):
        request = bash("while :; do :; done", limits={"cpuTimeMs": 300})
        self.ends(request, "timeout", "cpu_time_exceeded", limitsHit=["cpuTime"])

    def test_output_cap(self):
        request = exec_argv(["yes"], stdioMaxBytes=1000)
        result = self.ends(request, "error", "output_cap_exceeded", limitsHit=["stdio"])
        self.assertEqual((result["stdout"], result["truncated"]), ("y\n" * 500, True))

    def test_store_full(self):
        request = bash("for i in {1..60}; do : >$i; done")
        self.ends(request, "error", "store_full")
        self.assertEqual(len(self.supervisor.artifacts(request["runId"])), 50, "all that fit")

    @guest_only
    def test_memory(self):
        request = exec_argv(["tail", "/dev/zero"], limits={"memoryMaxBytes": 16 * MIB})
        self.ends(request, "error", "memory_limit_exceeded", limitsHit=["memory"])

    @guest_only
    def test_pids(self):
        script = "for (1..20) { defined(my $pid = fork) or exit $! + 0; sleep 600 unless $pid }"
        request = exec_argv(["perl", "-e", script], limits={"pidsMax": 8})
        self.ends(request, "error", "pids_limit_exceeded", limitsHit=["pids"], exitCode=11)

    @guest_only
    def test_each_quota(self):
        for folder, limit in [("output", "output"), ("logs", "logs"), ("tmp", "workspace")]:
            with self.subTest(folder):
                argv = ["dd", "if=/dev/zero", f"of=/workspace/{folder}/f", "bs=64k", "count=512"]
                request = exec_argv(argv, profile="small")
                result = self.ends(request, "error", "workspace_quota_exceeded", limitsHit=[limit])
                self.assertIn("No space left", result["stderr"])

    @guest_only
    def test_a_limit_that_the_program_survives_is_ok(self):
        request = bash(
            "dd if=/dev/zero of=/tmp/f bs=64k count=512; :", allow=["dd"], profile="small"
        )
        self.ends(request, "ok", None, exitCode=0, limitsHit=["workspace"])

    def test_one_operations_output_is_the_next_ones_input_and_hidden_from_another_org(self):
        run = fresh("run")
        self.ends(bash("echo made >note", run=run), "ok", None)
        self.ends(artifact_write("more", "too\n", run=run), "ok", None)
        argv = ["cat", "/workspace/input/note", "/workspace/input/more"]
        self.ends(
            exec_argv(argv, run=run, inputs=["note", "more"]), "ok", None, stdout="made\ntoo\n"
        )
        read = self.ends(artifact_read("note", run=run), "ok", None)
        self.assertEqual(read["payload"], {"content": "made\n", "encoding": "utf8", "size": 5})
        for request in [
            exec_argv(argv, org="other", run=run, inputs=["note"]),
            exec_argv(argv, org="other", inputs=[{"path": "note", "run": run}]),
            artifact_read("note", org="other", run=run),
        ]:
            self.ends(request, "denied", "artifact_not_found")
        self.supervisor.artifact("GET", run, "note", org="other").expect(404)


# With no pool, "nothing remains" is checked at once and means nothing at all.
STRICT = {
    "config": NO_POOL | {"store": {"runMaxFiles": 50}},
    "profiles": {"online": {"network": ["off", "proxy-only"], "egress": ["origin.test:80"]}},
}


class Status(Rows, Scenario):
    settings = STRICT


@guest_only
class StatusOnRootWithoutQuotas(Rows, Scenario):
    settings = STRICT | {"quotas": False}


class Evidence(Scenario):
    def test_hashes_are_of_what_was_sent_and_delivered(self):
        run = fresh("run")
        self.supervisor.upload(run, "in", b"data")
        request = bash("printf 'é\\n'; printf '\\377' >&2; printf x >out", run=run, inputs=["in"])
        result = self.supervisor.run(request)
        details = {key: result[key] for key in ("message", "payload", "artifacts", "egress")}
        self.assert_result(
            result,
            **{key: request[key] for key in ("id", "orgId", "runId", "correlationId", "op")},
            status="ok",
            dispatchHash=sha256(canonical(request)),
            detailsHash=sha256(canonical(details)),
            inputsHash=sha256(canonical([{"path": "in", "hash": sha256(b"data")}])),
            stdoutHash=sha256("é\n".encode()),
            stderrHash=sha256(b"\xff"),
            operationManifestHash=self.supervisor.get("/v1/sandbox/manifest").json["hash"],
        )
        [made] = result["artifacts"]
        self.assert_result(made, path="out", bytes=1, hash=sha256(b"x"), executable=False)
        with open(result["bwrapPath"], "rb") as bwrap:
            self.assertEqual(result["bwrapHash"], sha256(bwrap.read()))
        keys = self.supervisor.get("/v1/sandbox/keys").json["keys"]
        self.assertIn(result["signature"]["keyId"], [key["keyId"] for key in keys])

    def test_observed_facts_are_what_the_program_sees(self):
        code = (
            "import json, os\n"
            "os.chdir('/proc/self/ns'); spaces = {n: os.stat(n).st_ino for n in os.listdir()}\n"
            "status = dict(line.split(':', 1) for line in open('/proc/self/status'))\n"
            "print(json.dumps([spaces, {k: v.strip() for k, v in status.items()}]))"
        )
        result = self.run_ok(python(code))
        spaces, status = json.loads(result["stdout"])
        observed = result["observed"]
        self.assertEqual(len(observed["namespaces"]), 7)
        self.assertLessEqual(set(observed["namespaces"].values()), set(spaces.values()))
        self.assert_result(observed, noNewPrivs=True, capabilities=[], seccompMode=2)
        self.assert_result(status, NoNewPrivs="1", Seccomp="2", CapEff="0" * 16, CapBnd="0" * 16)

    def test_the_backend_says_what_was_enforced(self):
        result = self.run_ok(exec_argv(["true"], timeoutMs=10**9, stdioMaxBytes=10**9))
        self.assert_result(result["limits"], timeoutMs=600_000, stdioMaxBytes=262_144)
        if machine.production():
            self.assert_result(result, sandboxBackend="linux-bwrap-supervisor", unenforced=[])
            self.assert_result(
                result["limits"],
                pidsMax=64,
                memoryMaxBytes=512 * MIB,
                cpuMax="50000 100000",
                workspaceMaxBytes=1024 * MIB,
                workspaceOutputMaxBytes=256 * MIB,
                workspaceLogsMaxBytes=64 * MIB,
            )
            self.assert_result(result["limits"]["ioMax"][0], wbps=10 * MIB, riops=1000)
        else:
            self.assertEqual(result["sandboxBackend"], "linux-bwrap-development")
            for layer, limit in [("cgroup", "pidsMax"), ("quota", "workspaceMaxBytes")]:
                self.assertEqual(layer in result["unenforced"], result["limits"][limit] is None)
