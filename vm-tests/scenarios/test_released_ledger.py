"""A ledger that the first release wrote opens whole, and grows."""

import contextlib
import json
import sqlite3

from harness import Scenario, bash, host_only, machine, needs
from harness.site import Site

RELEASED = machine.REPO / "vm-tests/cases/released-ledger"


@host_only
@needs("openssl")
class ReleasedLedger(Scenario):
    def test_it_verifies_keeps_its_ids_and_takes_new_events(self):
        site = Site(self)
        with contextlib.closing(sqlite3.connect(site.ledger)) as database:
            database.executescript((RELEASED / "ledger.sql").read_text())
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
