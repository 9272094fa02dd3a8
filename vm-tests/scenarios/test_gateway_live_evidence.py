"""A production gateway in front of a worker that lies about a live sandbox."""

import contextlib
import json
import signal
import sqlite3

from harness import Scenario, bash, fresh, host_only, needs, run_path, wait_for
from harness.box import Box, open_sandbox, output
from harness.signed_sandbox import SignedSandbox
from harness.signing_worker import Key, canonical, digest
from harness.site import Site

OTHER = digest(b"other")


def unread(made, count):
    return [made.run({"id": fresh("cmd"), "argv": ["true"]}) for _ in range(count)]


@host_only
@needs("openssl")
class LyingAboutASandbox(Scenario):
    def setUp(self):
        self.site = Site(self, gateway={"orgs": {"few": {"maxLive": 2, "maxConcurrent": 1}}})
        self.worker = self.site.start_signing_worker()
        self.site.cut_over()
        self.gateway = self.site.start_gateway(self.worker.url)

    def prepare(self, api=None, **fields):
        sent = open_sandbox(profile="default", timeoutMs=30_000, **fields)
        return Box(api or self.gateway, sent), SignedSandbox(self.worker, sent)

    def open(self):
        box, made = self.prepare()
        return box.open(), made

    def assert_condemned(self, box, made, rule):
        """The ledger has ended it, its host was told to, and it takes no more commands."""
        last = self.gateway.events(box.sent)[-1]
        self.assert_result(last, code="bad_evidence", reason=rule, evidence=None)
        wait_for(lambda: made.is_cancelled, "the cancel")
        ran = len(made.receipts)
        refused = box.post("/commands", {"id": "later", "argv": ["true"]})
        self.assert_refused(refused, 502, "bad_evidence")
        self.assert_refused(box.post("/close"), 502, "bad_evidence")
        self.assertEqual(len(made.receipts), ran)

    def test_the_ledger_gets_every_receipt_read_or_not_and_no_argument(self):
        box, made = self.open()
        unread(made, 2)
        self.assertEqual(output(box.transcript(["echo", "a-secret-word"])), b"42\n")
        unread(made, 1)
        self.assertEqual(box.close(), made.result)
        self.assertEqual(box.close(), made.result)
        self.assertEqual(list(box.lines("/receipts?after=1")), made.receipts[1:])
        trail = ["requested", "opened", *["receipt"] * 4, "completed"]
        self.assertEqual(self.gateway.trail(box.sent), trail)
        self.assertNotIn("a-secret-word", self.site.must("ledger", "list", "--json"))
        self.assertIn("7 events; 6 signatures", self.site.must("ledger", "verify"))

    def test_a_receipt_that_is_cut_from_the_ledger_shows_though_the_rest_is_hashed_anew(self):
        box, _ = self.open()
        box.transcript(["true"])
        box.transcript(["true"])
        box.close()
        events = self.gateway.events(box.sent)
        self.gateway.stop(signal.SIGTERM)
        last = events[4] | {"seq": 4, "previous": events[2]["hash"]}
        del last["hash"]
        with contextlib.closing(sqlite3.connect(self.site.ledger)) as database, database:
            database.execute("DROP TRIGGER events_are_never_removed")
            database.execute("DELETE FROM events WHERE seq > 3")
            body = canonical(last)
            row = (last["orgId"], last["runId"], last["id"], digest(body), body.decode())
            database.execute("INSERT INTO events VALUES (?, 4, ?, ?, ?, ?)", row)
        self.assertIn("receipt 2 is missing", self.site.cli("ledger", "verify").stderr)

    def test_an_opening_must_be_one_and_of_this_dispatch(self):
        sign = self.worker.key.sign
        for lie, rule in [
            (lambda made: made.opening | {"durationMs": 2}, "signature"),
            (lambda made: sign(made.opening | {"dispatchHash": OTHER}), "dispatch"),
            (lambda made: sign(made.opening | {"bwrapHash": OTHER}), "pin"),
            (lambda made: sign(self.worker.unsigned(made.sent)), "live"),
        ]:
            with self.subTest(rule):
                box, made = self.prepare()
                made.opening = lie(made)
                self.assert_refused(box.try_open(), 502, "bad_evidence")
                self.assertEqual(self.gateway.trail(box.sent), ["requested", "failed"])
                self.assert_condemned(box, made, rule)

    def test_a_receipt_is_held_to_the_request_the_streams_and_the_chain(self):
        neighbour = Key(self.folder())
        self.site.must("trust", "add", neighbour.public)

        def changed(sign=self.worker.key.sign, **fields):
            return lambda lines: [*lines[:2], {"receipt": sign(lines[2]["receipt"] | fields)}]

        for name, lie, rule in [
            ("edited", changed(lambda receipt: receipt, exitCode=1), "signature"),
            ("another host's key", changed(neighbour.sign), "key"),
            ("another request", changed(requestHash=OTHER), "dispatch"),
            ("another sandbox", changed(sandboxId="other"), "live"),
            ("other input", changed(stdinHash=OTHER), "content"),
            ("other argv", changed(payload={"argv": ["ls"], "cwd": "/"}), "content"),
            ("output dropped", lambda lines: [lines[0], lines[2]], "content"),
            ("output added", lambda lines: [*lines[:2], *lines[1:]], "content"),
            ("a fork", changed(previous=OTHER), "chain"),
            ("a second of one number", changed(seq=1), "chain"),
        ]:
            with self.subTest(name):
                box, made = self.open()
                box.transcript(["true"])
                made.lines, made.listed = lie, lambda _: []
                last = box.transcript(["true"])[-1]
                self.assertEqual(list(last), ["error"])
                self.assertEqual(last["error"]["code"], "bad_evidence")
                self.assertEqual(self.gateway.trail(box.sent).count("receipt"), 1)
                self.assert_condemned(box, made, rule)

    def test_a_close_needs_the_whole_chain_in_order(self):
        for name, listed, bound in [
            ("one dropped", lambda all: [one for one in all if one["seq"] != 3], {}),
            ("the last dropped", lambda all: [one for one in all if one["seq"] != 4], {}),
            ("reordered", lambda all: all[::-1], {}),
            ("another head", list, {"head": OTHER}),
            ("one that was given out is left out", list, {"receipts": 0}),
        ]:
            with self.subTest(name):
                box, made = self.open()
                made.listed, made.bound = lambda _: [], bound
                box.transcript(["true"])
                unread(made, 3)
                made.listed = listed
                self.assert_refused(box.post("/close"), 502, "bad_evidence")
                self.assert_condemned(box, made, "chain")

    def test_a_sandbox_that_ends_by_itself_is_recorded_whole_by_a_later_gateway(self):
        (honest, kept), (lied, dropped) = self.open(), self.open()
        self.gateway.stop(signal.SIGKILL)
        dropped.listed = lambda receipts: receipts[:-1]
        for made in (kept, dropped):
            unread(made, 2)
            made.end("idle")
        self.gateway.start()
        wait_for(lambda: "completed" in self.gateway.trail(honest.sent), "the settler")
        self.assertEqual(self.gateway.trail(honest.sent).count("receipt"), 2)
        wait_for(lambda: "failed" in self.gateway.trail(lied.sent), "the settler")
        self.assert_condemned(lied, dropped, "chain")
        self.site.must("ledger", "verify")

    def test_no_receipt_is_given_out_while_the_ledger_is_away(self):
        box, made = self.open()
        home, away = self.site.ledger.parent, self.site.home / "away"
        made.lines = lambda lines: home.rename(away) and lines
        last = box.transcript(["true"])[-1]
        away.rename(home)
        self.assertEqual(last["error"]["code"], "ledger_unavailable")
        self.assertEqual(list(box.lines("/receipts?after=0")), made.receipts)

    def test_open_sandboxes_have_a_bound_of_their_own(self):
        few = self.gateway.as_holder_of(self.site.new_token("few"))
        (first, made), (second, _), (third, _), (fourth, _) = (
            self.prepare(few, org="few") for _ in range(4)
        )
        first.open()
        second.open()
        self.assert_ok(few.run(bash("true", org="few")))
        elsewhere = self.site.start_gateway(self.worker.url)
        elsewhere.headers = few.headers
        for api in (few, elsewhere):
            refused = self.assert_refused(third.through(api).try_open(), 429, "org_limit")
            self.assertIn("maxLive", refused["message"])
        first.open()
        second.close()
        third.open()
        made.end("idle")
        wait_for(lambda: fourth.try_open().status == 200, "the place of the one that ended")

    def test_only_its_own_org_reaches_it_and_only_while_its_build_has_a_record(self):
        box, made = self.open()
        request = {"id": "one", "argv": ["true"]}
        operation = f"{run_path(box.sent['runId'])}/ops/{box.sent['id']}"
        routes = [
            ("GET", box.path, None),
            ("GET", f"{box.path}/receipts", None),
            ("GET", f"{box.path}/commands/one", None),
            ("POST", f"{box.path}/commands", request),
            ("POST", f"{box.path}/commands/one/stdin", b"x"),
            ("POST", f"{box.path}/commands/one/control", {"cancel": True}),
            ("POST", f"{box.path}/snapshots", None),
            ("POST", f"{box.path}/close", None),
            ("POST", f"{operation}/stdin", b"x"),
            ("POST", f"{operation}/control", {"cancel": True}),
        ]
        stranger = self.gateway.as_holder_of(self.site.new_token("other"))
        operator = self.gateway.as_holder_of(self.site.must("token", "new", "--operator").strip())
        for method, route, body in routes:
            with self.subTest(f"{method} {route}"):
                self.assert_refused(stranger.request(method, route, body), 403, "forbidden")
                self.assert_refused(operator.request(method, route, body), 403, "forbidden")
                as_own = route.replace(box.sent["orgId"], "other")
                self.assert_refused(stranger.request(method, as_own, body), 404, "not_found")
        self.assert_refused(box.through(stranger).try_open(), 403, "forbidden")
        self.assert_refused(self.gateway.post(box.sent), 400, "invalid_request", "op")
        self.site.must("cutover", "revoke")
        self.assert_refused(box.post("/commands", request), 503, "cutover_missing")
        self.assertEqual((made.receipts, made.result, made.is_cancelled), ([], None, False))

    def test_a_changed_manifest_needs_a_record_and_what_began_before_still_verifies(self):
        def change(text):
            self.site.file(text).rename(self.site.home / "manifest.json")

        box, _ = self.open()
        before, after = self.site.manifest, json.loads(json.dumps(self.site.manifest))
        del after["profiles"]["agent"]
        change(json.dumps(after))
        self.assert_ok(self.gateway.run(bash("true")))
        self.worker.manifest = after
        self.assert_refused(self.gateway.post(bash("true")), 502, "bad_evidence")

        self.site.manifest = after
        self.site.cut_over()
        for text in (json.dumps(after), "{"):
            change(text)
            for on_host in (after, before):
                self.worker.manifest = on_host
                self.assert_ok(self.gateway.run(bash("true")))
            removed = self.gateway.post(bash("true", profile="agent"))
            self.assertIn("unknown_profile", self.assert_refused(removed, 403, "denied")["message"])

        change(json.dumps(after))
        self.gateway.stop(signal.SIGKILL)
        self.gateway.start()
        self.assertEqual(output(box.transcript(["true"])), b"42\n")
        self.assert_ok(box.close())
        self.worker.manifest = after | {"operations": {}}
        self.assert_refused(self.gateway.post(sent := bash("true")), 502, "bad_evidence")
        self.assertEqual(self.gateway.events(sent)[-1]["reason"], "manifest")
