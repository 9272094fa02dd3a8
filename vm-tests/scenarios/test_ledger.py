"""The same scenarios on SQLite and on PostgreSQL."""

import contextlib
import http.client
import json
import signal
import sqlite3
import threading

from harness import (
    ORG,
    Scenario,
    bash,
    fresh,
    host_only,
    in_background,
    needs,
    run_path,
    wait_for,
)
from harness.servers import INITDB, Postgres, certificate
from harness.signing_worker import canonical, digest
from harness.site import Site, open_site


class LedgerScenarios:
    def start(self):
        self.site = Site(self, gateway=self.ledger_settings())
        self.worker = self.site.start_signing_worker()
        self.gateway = self.site.start_gateway(self.worker.url, "--development")

    def listed(self):
        return [
            json.loads(line) for line in self.site.must("ledger", "list", "--json").splitlines()
        ]

    def test_events_are_chained_for_each_org_and_can_be_read(self):
        self.start()
        other = self.gateway.as_holder_of(self.site.new_token("other"))
        result = self.gateway.run(first := bash("true", run="r"))
        other.run(bash("true", org="other", run="r"))
        self.gateway.run(bash("true", run="r2"))
        self.gateway.run(bash("true", run="r"))

        own = [event for event in self.listed() if event["orgId"] == ORG]
        self.assertEqual([event["seq"] for event in own], [1, 2, 3, 4, 5, 6])
        self.assertEqual([e["previous"] for e in own], [None] + [e["hash"] for e in own[:-1]])
        for event in own:
            body = {key: value for key, value in event.items() if key != "hash"}
            self.assert_result(event, hash=digest(canonical(body)), host="signer", development=True)
        shown = json.loads(self.site.must("ledger", "show", first["id"]))
        self.assertEqual(shown, own[:2])
        self.assertEqual(shown[1]["evidence"]["signature"], result["signature"])
        self.assertIn("8 events; 4 signatures", self.site.must("ledger", "verify"))

        page = self.gateway.get(f"{run_path('r')}/events?limit=3").expect(200).json
        self.assertEqual(([event["seq"] for event in page["events"]], page["next"]), ([1, 2, 5], 5))
        page = self.gateway.get(f"{run_path('r')}/events?after=5").expect(200).json
        self.assertEqual(page, {"events": own[5:], "next": None})

    def test_tampering_shows(self):
        self.start()
        for _ in range(4):
            self.gateway.run(bash("true"))
        head = self.site.file(self.site.must("ledger", "head"))
        self.gateway.stop(signal.SIGTERM)
        for statement in ["DELETE FROM events", "UPDATE events SET run = 'x'"]:
            with self.assertRaisesRegex(Exception, "append-only"):
                self.sql(statement)
        self.drop_triggers()
        self.sql("CREATE TABLE saved AS SELECT * FROM events")

        def rewritten(seq, change):
            event = self.listed()[seq - 1]
            del event["hash"]
            change(event)
            body = canonical(event)
            values = f"body = '{body.decode()}', hash = '{digest(body)}'"
            return f"UPDATE events SET {values} WHERE seq = {seq}"

        edit = """UPDATE events SET body = replace(body, '"exitCode":0', '"exitCode":1')"""
        for statement, needs_head, expected in [
            (edit + " WHERE seq = 4", False, "event 4: it was edited"),
            ("UPDATE events SET run = 'x' WHERE seq = 3", False, "event 3: it was edited"),
            ("DELETE FROM events WHERE seq = 5", False, "event 5: it was removed"),
            ("DELETE FROM events WHERE seq = 1", False, "event 1: it was removed"),
            (rewritten(3, lambda e: e.update(op="x")), False, "event 4: it does not follow"),
            (rewritten(8, lambda e: e["evidence"].update(exitCode=1)), False, "does not verify"),
            (rewritten(8, lambda e: e.update(op="x")), True, "the chain was rewritten"),
            ("DELETE FROM events WHERE seq > 6", True, "its tail was cut"),
            ("DELETE FROM events", True, "its tail was cut"),
        ]:
            with self.subTest(statement[:60]):
                self.site.must("ledger", "verify", "--head", head)
                self.sql(statement)
                self.assertEqual(self.site.cli("ledger", "verify").returncode, int(not needs_head))
                checked = self.site.cli("ledger", "verify", "--head", head)
                self.sql("DELETE FROM events; INSERT INTO events SELECT * FROM saved")
                self.assertEqual(checked.returncode, 1)
                self.assertIn(expected, checked.stderr)

    def test_no_answer_is_lost_to_a_sigkill_and_nothing_runs_twice(self):
        self.start()
        sent, answered = [], []

        def call():
            with contextlib.suppress(OSError, http.client.HTTPException, ValueError):
                for _ in range(5000):
                    sent.append(dispatch := bash("true"))
                    answered.append(self.gateway.run(dispatch)["id"])

        callers = [in_background(call) for _ in range(4)]
        wait_for(lambda: len(answered) >= 20 or any(c.done() for c in callers), "some answers")
        self.gateway.stop(signal.SIGKILL)
        for caller in callers:
            caller.result()
        self.gateway.start()

        events = self.listed()
        completed = {event["id"] for event in events if event["type"].endswith("completed")}
        self.assertGreaterEqual(len(answered), 20)
        self.assertLessEqual(set(answered), completed)
        self.assertLessEqual(set(self.worker.dispatched), {event["id"] for event in events})
        for dispatch in sent:
            if dispatch["id"] in self.worker.results:
                self.assert_ok(self.gateway.run(dispatch))
                self.assertEqual(self.gateway.trail(dispatch), ["requested", "completed"])
        self.assertEqual(len(self.worker.dispatched), len(set(self.worker.dispatched)))
        self.site.must("ledger", "verify")

    def test_a_repeat_never_runs_again_unless_nothing_ran(self):
        self.start()
        gateway, worker, honest = self.gateway, self.worker, self.worker.answer
        first = gateway.run(sent := bash("true"))
        self.assertEqual(gateway.run(sent), first)
        self.assert_refused(gateway.post(sent | {"timeoutMs": 5}), 409, "duplicate_id")
        worker.results.clear()
        self.assert_refused(gateway.post(sent), 410, "result_expired")
        self.assertEqual(gateway.trail(sent), ["requested", "completed"])

        worker.answer = lambda sent: worker.honest(sent) and None
        self.assert_refused(gateway.post(lost := bash("true")), 502, "worker_unavailable")
        self.assert_ok(gateway.run(lost))
        self.assertEqual(gateway.trail(lost), ["requested", "failed", "completed"])
        self.assertEqual(worker.dispatched, [sent["id"], lost["id"]])

        full = {"error": {"code": "at_capacity", "message": "full", "field": None}}
        worker.answer = lambda _: (503, full)
        response = gateway.post(turned_away := bash("true"))
        self.assert_refused(response, 503, "at_capacity")
        self.assertTrue(response.headers["Retry-After"])
        worker.answer = honest
        self.assert_ok(gateway.run(turned_away))
        self.assertEqual(
            gateway.trail(turned_away), ["requested", "failed", "requested", "completed"]
        )

    def test_a_lost_answer_is_settled_unasked_and_before_its_run_is_deleted(self):
        self.start()
        gateway, worker = self.gateway, self.worker
        worker.answer = lambda sent: worker.honest(sent) and None
        unasked, deleted, swapped = bash("true"), bash("true"), bash("true")
        for sent in (unasked, deleted):
            self.assert_refused(gateway.post(sent), 502, "worker_unavailable")
        gateway.request("DELETE", run_path(deleted["runId"]))
        self.assertEqual(gateway.trail(deleted), ["requested", "failed", "completed"])

        worker.answer = lambda _: None
        worker.results[swapped["id"]] = worker.results[unasked["id"]]
        self.assert_refused(gateway.post(swapped), 502, "worker_unavailable")
        wait_for(lambda: gateway.trail(unasked)[-1] == "completed", "the real end")
        wait_for(lambda: "does not verify" in gateway.service.log(), "the other's refusal")
        self.assertEqual(gateway.trail(swapped), ["requested", "failed"])

    def test_two_gateways_share_one_chain_and_run_an_id_once(self):
        self.start()
        second = self.site.start_gateway(self.worker.url, "--development")
        for _ in range(5):
            dispatches = [bash("true", run="shared") for _ in range(4)]
            calls = [[in_background(g.run, d) for g in (self.gateway, second)] for d in dispatches]
            for one, other in calls:
                self.assertEqual(one.result(), other.result())
        self.assertEqual(len(self.worker.dispatched), 20)
        self.assertIn("40 events", self.site.must("ledger", "verify"))

    def test_with_the_ledger_down_nothing_is_dispatched(self):
        self.start()
        self.gateway.run(bash("true"))
        with self.ledger_down():
            self.assert_refused(self.gateway.post(sent := bash("true")), 503, "ledger_unavailable")
        self.assertEqual(len(self.worker.dispatched), 1)
        self.assert_ok(self.gateway.run(sent))

    def test_a_result_is_held_back_until_the_ledger_has_it(self):
        self.start()
        release = threading.Event()
        self.worker.answer = lambda sent: release.wait(120) and (200, self.worker.honest(sent))
        call = in_background(self.gateway.post, sent := bash("true"))
        wait_for(lambda: self.worker.dispatched, "the dispatch")
        with self.ledger_down():
            release.set()
            self.assert_refused(call.result(), 503, "ledger_unavailable")
        self.assert_ok(self.gateway.run(sent))
        self.assertEqual(self.gateway.trail(sent), ["requested", "completed"])
        self.assertEqual(self.worker.dispatched, [sent["id"]])

    def test_no_secret_reaches_the_ledger_or_a_log(self):
        self.site, worker, gateway = open_site(self, self.supervisor, self.ledger_settings())
        secret = fresh("secret")
        script = f"echo {secret}; echo {secret} >&2; cat; echo {secret} > {secret}"
        sent = bash(script, allow=["cat"], stdin=secret)
        self.assert_ok(gateway.run(sent), stdout=f"{secret}\n{secret}")
        list(gateway.stream(bash(script, allow=["cat"], stdin=secret)))
        gateway.post(bash(script, inputs=[secret])).expect(403)
        gateway.post(bash(script, allow=[f"/opt/{secret}"])).expect(403)
        gateway.post(bash(script) | {secret: secret}).expect(400)
        gateway.as_holder_of(secret).post(sent).expect(401)

        kept = self.everything_stored()
        self.assertIn(sent["id"], kept)
        kept += gateway.service.log() + worker.service.log() + self.supervisor.log()
        kept += (self.site.control / "tokens.json").read_text()
        for hidden in (secret, self.site.token, self.site.worker_token.read_text().strip()):
            self.assertNotIn(hidden, kept)


@host_only
@needs("openssl")
class OnSqlite(LedgerScenarios, Scenario):
    def ledger_settings(self):
        return {}

    def sql(self, script):
        with contextlib.closing(sqlite3.connect(self.site.ledger)) as database:
            database.executescript(script)

    def drop_triggers(self):
        self.sql("DROP TRIGGER events_are_never_changed; DROP TRIGGER events_are_never_removed")

    def everything_stored(self):
        return "".join(f.read_text(errors="replace") for f in self.site.ledger.parent.iterdir())

    @contextlib.contextmanager
    def ledger_down(self):
        away = self.site.ledger.parent.rename(self.site.home / "away")
        try:
            yield
        finally:
            away.rename(self.site.ledger.parent)

    def test_a_short_outage_at_an_operations_end_only_delays_its_answer(self):
        self.start()
        release = threading.Event()
        self.worker.answer = lambda sent: release.wait(120) and (200, self.worker.honest(sent))
        call = in_background(self.gateway.run, sent := bash("true"))
        wait_for(lambda: self.worker.dispatched, "the dispatch")
        with self.ledger_down():
            release.set()
            wait_for(lambda: "ledger is unavailable" in self.gateway.service.log(), "a failure")
        self.assert_ok(call.result())
        self.assertEqual(self.gateway.trail(sent), ["requested", "completed"])


@host_only
@needs("openssl", INITDB)
class OnPostgres(LedgerScenarios, Scenario):
    @classmethod
    def setUpClass(cls):
        cls.postgres = Postgres()
        cls.addClassCleanup(cls.postgres.close)

    def ledger_settings(self):
        return self.postgres.new_ledger()

    def sql(self, script):
        return self.postgres.sql(self.site.config["gateway"]["ledger"], script)

    def drop_triggers(self):
        self.sql("DROP TRIGGER events_are_never_changed ON events")

    def test_the_urls_sslmode_and_sslrootcert_are_kept_to(self):
        """The certificate is for 127.0.0.1, and not for localhost."""
        self.start()
        settings = self.site.config["gateway"]
        url, own = settings["ledger"], settings.pop("ledgerCa")
        other, _ = certificate(self.folder())
        for host, query, refusal in (
            ("127.0.0.1", f"sslmode=verify-full&sslrootcert={own}", None),
            ("127.0.0.1", f"sslrootcert={own}", None),
            ("localhost", f"sslmode=verify-ca&sslrootcert={own}", None),
            ("localhost", f"sslmode=verify-full&sslrootcert={own}", "not valid for name"),
            ("127.0.0.1", f"sslmode=verify-ca&sslrootcert={other}", "invalid peer certificate"),
            ("127.0.0.1", "sslmode=verify-full&sslrootcert=system", "invalid peer certificate"),
        ):
            with self.subTest(host=host, query=query):
                self.site.configure(gateway={"ledger": f"{url.replace('127.0.0.1', host)}?{query}"})
                self.site.must("validate")
                listed = self.site.cli("ledger", "list")
                self.assertEqual(listed.returncode != 0, bool(refusal), listed.stderr)
                self.assertIn(refusal or "", listed.stderr)
        self.site.configure(gateway={"ledger": f"{url}?sslcert=/a"})
        self.assertIn("`sslcert`", self.site.cli("validate").stderr)

    def everything_stored(self):
        return self.sql("TABLE events; TABLE runs; TABLE stores") + self.postgres.child.log()

    @contextlib.contextmanager
    def ledger_down(self):
        self.postgres.stop()
        try:
            yield
        finally:
            self.postgres.start()
