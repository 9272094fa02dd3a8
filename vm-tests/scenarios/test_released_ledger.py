"""A ledger that the first release wrote opens whole, and grows."""

import contextlib
import json
import re
import sqlite3

from harness import Scenario, bash, host_only, machine, needs
from harness.box import Box, open_sandbox
from harness.servers import INITDB, Postgres
from harness.signed_sandbox import SignedSandbox
from harness.site import Site

RELEASED = machine.REPO / "vm-tests/cases/released-ledger"


@host_only
@needs("openssl")
class ReleasedLedger(Scenario):
    def test_it_verifies_keeps_its_ids_and_takes_new_events(self):
        site = Site(self)
        with contextlib.closing(sqlite3.connect(site.ledger)) as database:
            database.executescript((RELEASED / "ledger.sql").read_text())
        self.assert_opens_whole(site)

    @needs(INITDB)
    def test_the_same_in_postgresql(self):
        postgres = Postgres()
        self.addCleanup(postgres.close)
        settings = postgres.new_ledger()
        dump = re.sub(r"CREATE TRIGGER .*\n.*END;", "", (RELEASED / "ledger.sql").read_text())
        postgres.sql(settings["ledger"], dump)
        self.assert_opens_whole(Site(self, gateway=settings))

    def assert_opens_whole(self, site):
        site.must("trust", "add", RELEASED / "trusted-keys.pem")
        verify = ("ledger", "verify", "--head", RELEASED / "head.json")
        self.assertIn("7 events; 2 signatures", site.must(*verify))

        worker = site.start_signing_worker()
        gateway = site.start_gateway(worker.url, "--development")
        old = bash("echo 42 >answer", id="completed", run="run_1")
        self.assert_refused(gateway.post(old), 410, "result_expired")
        self.assertEqual(gateway.trail(old), ["requested", "completed"])
        self.assert_ok(gateway.run(new := bash("true", run="run_1")))
        self.assertEqual(worker.dispatched, [new["id"]])

        events = gateway.events(new)
        self.assertEqual([event["host"] for event in events], ["host-a"] * 2)
        head = json.loads((RELEASED / "head.json").read_text())["heads"][new["orgId"]]
        self.assertGreater(events[0]["seq"], head["seq"])
        self.assertIn("3 signatures", site.must(*verify))

        box = Box(gateway, open_sandbox(profile="default", timeoutMs=30_000, run="run_1"))
        SignedSandbox(worker, box.sent)
        box.open().transcript(["true"])
        box.close()
        self.assertIn("6 signatures", site.must(*verify))
