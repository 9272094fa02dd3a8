"""Live sandboxes, images and reloads behind HAProxy, with two gateways on PostgreSQL."""

import http.client
import io
import json
import signal
import tarfile

from harness import (
    MIB,
    NO_POOL,
    ORG,
    Scenario,
    bash,
    exec_argv,
    fresh,
    host_only,
    in_background,
    needs,
    needs_root,
    run_path,
    wait_for,
)
from harness.box import Box, open_sandbox, output
from harness.servers import INITDB, Haproxy, Postgres, certificate
from harness.signing_worker import canonical, digest
from harness.site import Site

IMAGES, SNAPSHOTS = f"/v1/sandbox/orgs/{ORG}/images", f"/v1/sandbox/orgs/{ORG}/snapshots"


def image_of(content):
    """An import's body: one layer with the file /data."""
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        (entry := tarfile.TarInfo("data")).size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    tar = layer.getvalue()
    description = json.dumps({"layers": [digest(tar)]}).encode()
    return b"%b\n%b%b\0\0\0\0" % (description, len(tar).to_bytes(4, "big"), tar), digest(tar)


def read_until(lines, wanted):
    seen = b""
    while wanted not in seen:
        seen += output([next(lines)])


class TwoHosts(Scenario):
    def setUp(self):
        postgres = Postgres()
        self.addCleanup(postgres.close)
        orgs = {ORG: {"maxConcurrent": 1}, "small": {"storeMaxBytes": MIB}}
        self.site = Site(self, gateway={**postgres.new_ledger(), "orgs": orgs})
        cert, key = certificate(self.folder())
        self.hosts = {name: self.start_supervisor(config=NO_POOL) for name in ("host-a", "host-b")}
        self.workers = {
            name: self.site.start_worker(host, "--name", name, "--tls-cert", cert, "--tls-key", key)
            for name, host in self.hosts.items()
        }
        haproxy = Haproxy(self, cert)
        haproxy.serve({name: worker.port for name, worker in self.workers.items()})
        self.one, self.two = (self.site.start_gateway(haproxy.url, "--development") for _ in "12")

    def open(self, **fields):
        return Box(self.one, open_sandbox(**fields)).open()

    def host_of(self, sent):
        return self.one.events(sent)[0]["host"]

    def run_on(self, host):
        """A new run that an upload has placed there."""

        def placed():
            self.one.upload(run := fresh("run"), "name", run.encode())
            return self.hosts[host].artifacts(run) and run

        return wait_for(placed, f"a run on {host}")


@host_only
@needs("haproxy", "openssl", INITDB)
class LiveFleet(TwoHosts):
    def test_any_gateway_serves_a_sandbox_as_it_streams_and_after_a_restart(self):
        box = self.open(state=True)
        other = box.through(self.two)
        lines = box.stream(["cat"], id="cat", openStdin=True)
        typing = http.client.HTTPConnection("127.0.0.1", self.two.port)
        self.addCleanup(typing.close)
        typing.putrequest("POST", f"{box.path}/commands/cat/stdin")
        for name, value in {**self.two.headers, "Transfer-Encoding": "chunked"}.items():
            typing.putheader(name, value)
        typing.endheaders()
        for word in (b"one", b"two"):
            typing.send(b"3\r\n%b\r\n" % word)
            read_until(lines, word)
        typing.send(b"0\r\n\r\n")
        self.assertEqual(json.load(typing.getresponse()), {"bytes": 6})
        self.assert_ok(self.one.run(bash("true")))

        self.one.stop(signal.SIGKILL)
        lines.close()
        self.one.start()
        self.assertEqual(box.get().expect(200).json["commands"], ["cat"])
        box.post("/commands/cat/stdin?offset=3&close=true", b"twothree").expect(200)
        whole = list(other.lines("/commands/cat"))
        self.assertEqual(output(whole), b"onetwothree")
        self.assertEqual(list(box.lines("/commands/cat?from=2")), whole[2:])
        self.assert_refused(box.post("/commands/cat/stdin", b"x"), 409, "command_ended")

        size = ["sh", "-c", "read line; stty size"]
        lines = box.stream(size, id="size", terminal={"rows": 24, "columns": 80})
        other.post("/commands/size/control", {"resize": {"rows": 30, "columns": 99}}).expect(200)
        other.post("/commands/size/stdin", b"\n").expect(200)
        self.assertIn(b"30 99", output(lines))
        self.assertEqual(
            len(output(box.transcript(["head", "-c4M", "/dev/zero"], piped=True))), 4 * MIB
        )
        box.stream(["sleep", "3600"], piped=True).close()
        wait_for(lambda: not box.get().json["commands"], "a piped command to follow its reader")

        other.must("sh", "-c", "echo kept > /workspace/state/file")
        box.stream(["sleep", "3600"]).close()
        run = run_path(box.sent["runId"])
        self.assert_refused(self.two.request("DELETE", run), 409, "run_busy")
        self.assert_ok(result := other.close())
        self.assertEqual(box.close(), result)
        self.assertEqual(self.one.get(f"{run}/state/file").body, b"kept\n")
        late = box.post("/commands", {"id": "late", "argv": ["true"]})
        self.assert_refused(late, 410, "sandbox_ended")
        trail = ["requested", "opened", *["receipt"] * 6, "completed"]
        self.assertEqual(self.one.trail(box.sent), trail)
        self.site.must("ledger", "verify")

    def test_many_streams_keep_out_no_input_control_or_close(self):
        box = self.open()
        streams = [box.stream(["cat"], id=f"cat{n}", openStdin=True) for n in range(12)]
        box.post("/commands/cat0/stdin?close=true", b"heard").expect(200)
        self.assertEqual(output(streams.pop(0)), b"heard")
        box.post("/commands/cat1/control", {"signal": 15}).expect(200)
        self.assertEqual(list(streams.pop(0))[-1]["receipt"]["signal"], 15)
        self.assertEqual(box.close()["extensions"]["live"]["receipts"], 12)
        self.assertEqual({list(lines)[-1]["receipt"]["status"] for lines in streams}, {"cancelled"})

    def test_an_abandoned_sandbox_ends_though_gateways_look_after_it(self):
        """Its idle time is longer than their pause between two looks."""
        box = self.open(idleMs=4000)
        wait_for(lambda: "completed" in self.one.trail(box.sent), "its end")
        self.assertEqual(box.close()["extensions"]["live"]["endedBy"], "idle")

    def test_a_host_that_stops_or_crashes_leaves_a_true_record(self):
        for name, number in (("host-a", signal.SIGTERM), ("host-b", signal.SIGKILL)):
            box = self.open(run=self.run_on(name))
            box.must("true")
            self.hosts[name].stop(number)
            self.hosts[name].start()
            refused = box.post("/commands", {"id": "late", "argv": ["true"]})
            self.assert_refused(refused, 410, "sandbox_ended")
            self.assertNotEqual((result := box.close())["status"], "ok")
            self.assertEqual(self.one.trail(box.sent)[:3], ["requested", "opened", "receipt"])
            recorded = self.one.events(box.sent)[3]["evidence"]
            self.assertEqual(recorded["signature"], result["signature"])
        self.site.must("ledger", "verify")

    def test_a_one_shot_operation_takes_input_as_it_comes(self):
        sent = exec_argv(["cat"], openStdin=True)
        stdin = f"{run_path(sent['runId'])}/ops/{sent['id']}/stdin?offset=0&close=true"
        self.assert_refused(self.two.request("POST", stdin, b"late"), 404, "not_found")
        call = in_background(self.one.run, sent)
        wait_for(lambda: self.two.request("POST", stdin, b"late").status == 200, "the dispatch")
        self.assert_ok(call.result(), stdout="late")

    def test_a_run_that_has_only_uploads_moves_to_the_run_that_it_names(self):
        shared, own, id = self.run_on("host-a"), self.run_on("host-b"), fresh("op")
        for route, content in [
            ("artifacts/bin/tool?mode=488&modifiedNs=5&runExpireSeconds=86400", b"tool"),
            ("artifacts/link?kind=symlink", b"name"),
            ("artifacts/empty?kind=folder&mode=448", b""),
            (f"artifacts/staged?stagedFor={id}", b"staged\n"),
            ("state/notes", b"notes\n"),
        ]:
            self.one.request("PUT", f"{run_path(own)}/{route}", content).expect(200, 201)
        before = self.one.get(f"{run_path(own)}/artifacts").json
        inputs = ["staged", {"path": "name", "run": shared, "as": "theirs"}]
        script = "cd /workspace; cat input/staged state/notes input/theirs"
        sent = bash(script, allow=["cat"], run=own, id=id, inputs=inputs, state=True)
        self.assert_ok(self.two.run(sent), stdout=f"staged\nnotes\n{shared}")
        self.assertEqual(self.hosts["host-a"].get(f"{run_path(own)}/artifacts").json, before)
        self.assertEqual(self.hosts["host-b"].artifacts(own), [])
        (listed,) = (r for r in self.one.get("/v1/sandbox/runs").json["runs"] if r["runId"] == own)
        self.assertTrue(listed["expiresAt"])

    def test_hosts_are_reloaded_one_at_a_time_with_no_refusal(self):
        runs = {name: self.run_on(name) for name in self.hosts}
        box, manifest = self.open(), json.loads(json.dumps(self.site.manifest))
        hashes = dict.fromkeys(self.hosts, digest(canonical(manifest)))
        manifest["profiles"]["default"]["limits"]["stdioMaxBytes"] -= 1
        self.site.file(json.dumps(manifest)).rename(self.site.home / "manifest.json")
        for name, host in self.hosts.items():
            host.manifest_file.write_text(json.dumps(manifest))
            host.daemon.signal(signal.SIGHUP)
            hashes[name] = new = digest(canonical(manifest))
            wait_for(
                lambda h=host, new=new: new in h.get("/v1/sandbox/manifest").body.decode(), "it"
            )
            for each, run in runs.items():
                result = self.two.run(bash("true", run=run))
                self.assert_ok(result, operationManifestHash=hashes[each])
        self.assertEqual(box.must("echo", "still"), "still\n")
        self.assert_ok(box.close())


@host_only
@needs_root
@needs("haproxy", "openssl", INITDB)
class RootsInAFleet(TwoHosts):
    def listed(self, api, route=IMAGES):
        return {(i["name"], i["host"]) for i in api.get(route).expect(200).json["images"]}

    def test_an_image_reaches_every_host_or_one_and_only_its_org(self):
        body, layer = image_of(b"content")
        self.one.request("PUT", f"{IMAGES}/library/one:1?host=host-b", body).expect(200, 201)
        layers = ("POST", f"/v1/sandbox/orgs/{ORG}/layers", {"layers": [layer]})
        self.assertEqual(self.two.request(*layers).json, {"present": 0})
        self.one.request("PUT", f"{IMAGES}/all", body).expect(200, 201)
        self.assertEqual(self.two.request(*layers).json, {"present": 1})
        own = {("all", "host-a"), ("all", "host-b"), ("library/one:1", "host-b")}
        self.assertEqual(self.listed(self.two), own)

        for run in (self.run_on("host-a"), *(fresh("run") for _ in range(4))):
            box = self.open(image="library/one:1", run=run)
            self.assertEqual(
                output(box.transcript(["/.sandbox/tool", "read", "/data"])), b"content"
            )
            self.assertEqual(self.host_of(box.sent), "host-b")
            box.close()
        self.assert_ok(self.one.run(bash("true", run=(fixed := self.run_on("host-a")))))
        missing = Box(self.two, open_sandbox(image="library/one:1", run=fixed)).try_open()
        message = self.assert_refused(missing, 403, "denied")["message"]
        self.assertRegex(message, "^image_not_found: the host host-a has no .*host-b has")

        small = self.one.as_holder_of(self.site.new_token("small"))
        operator = self.one.as_holder_of(self.site.must("token", "new", "--operator").strip())
        theirs = IMAGES.replace(ORG, "small")
        for api, method, route in [
            (small, "GET", IMAGES),
            (small, "GET", SNAPSHOTS),
            (small, "DELETE", f"{IMAGES}/all"),
            (small, "PUT", f"{theirs}/base?shared=true"),
            (small, "DELETE", f"{theirs}/base?shared=true"),
            (operator, "DELETE", f"{IMAGES}/all"),
            (operator, "GET", SNAPSHOTS),
        ]:
            self.assert_refused(api.request(method, route), 403, "forbidden")
        self.assertEqual(operator.request(*layers).json, {"present": 0})
        operator.request("PUT", f"{IMAGES}/base?shared=true", body).expect(200, 201)
        shared = {("base", "host-a"), ("base", "host-b")}
        self.assertEqual(self.listed(small, theirs), shared)
        self.assertEqual(self.listed(operator), shared)
        self.two.request("DELETE", f"{IMAGES}/library/one:1").expect(200)
        self.two.request("DELETE", f"{IMAGES}/all").expect(200)
        self.assertEqual(self.listed(self.one), shared)

        too_large = small.request("PUT", f"{theirs}/large", image_of(bytes(MIB))[0])
        self.assert_refused(too_large, 429, "org_limit")
        self.assertEqual(self.listed(small, theirs), shared)
        half = b"x" * (MIB * 6 // 10)
        small.request("PUT", f"{theirs}/half", image_of(half)[0]).expect(200, 201)
        self.assert_refused(small.artifact("PUT", "r", "more", half, "small"), 429, "org_limit")
        small.request("DELETE", f"{theirs}/half").expect(200)
        small.upload("r", "more", half, "small")

    def test_a_new_run_goes_to_its_snapshot_or_to_the_state_that_it_takes(self):
        host, other = "host-a", "host-b"
        source = self.open(run=self.run_on(host), state=True)
        source.must("sh", "-c", "echo root > /home/user/file; echo state > /workspace/state/file")
        snapshot = source.post("/snapshots").expect(200, 201).json
        source.close()
        self.assertEqual(self.two.get(SNAPSHOTS).json["snapshots"], [snapshot])
        self.assertEqual(snapshot["host"], host)
        copy = {"from": source.sent["runId"]}
        copied = self.run_on(other)
        self.two.request("POST", f"{run_path(copied)}/state-copy", copy).expect(200)
        for fields, path, content in [
            ({"snapshot": snapshot["id"], "run": self.run_on(other)}, "/home/user/file", b"root\n"),
            ({"mounts": [{"state": copy["from"], "at": "/data"}]}, "/data/file", b"state\n"),
            ({"run": copied, "state": True}, "/workspace/state/file", b"state\n"),
        ]:
            box = self.open(**fields).through(self.two)
            self.assertEqual(
                (box.must("cat", path).encode(), self.host_of(box.sent)), (content, host)
            )
            box.close()

        self.assert_ok(self.one.run(bash("true", run=(fixed := self.run_on(other)))))
        apart = Box(self.one, open_sandbox(snapshot=snapshot["id"], run=fixed)).try_open()
        self.assertIn(snapshot["id"], self.assert_refused(apart, 400, "invalid_request")["message"])
        small = self.one.as_holder_of(self.site.new_token("small"))
        foreign = Box(small, open_sandbox(snapshot=snapshot["id"], org="small")).try_open()
        self.assertEqual(foreign.json["result"]["reason"], "snapshot_not_found")
        self.two.request("DELETE", f"{SNAPSHOTS}/{snapshot['id']}").expect(200)
