"""Gateway, worker and supervisor in production mode, each under its shipped unit."""

import json

from harness import ORG, Scenario, bash, deadline, guest_only, kernel, machine
from harness.network import NetworkScenario
from harness.site import SOCKET_GROUP, Site, assert_statuses_map, make_users


@guest_only
class UnderTheUnits(Scenario):
    def test_from_a_closed_gateway_to_every_status(self):
        make_users()
        supervisor = self.start_supervisor(config=SOCKET_GROUP)
        site = Site(self, supervisor.manifest)
        worker = site.start_worker(supervisor)
        gateway = site.start_gateway(worker.url)
        for server in (worker, gateway):
            status = kernel.process(server.service.pid).status()
            self.assertNotEqual(status["Uid"].split()[0], "0")
            self.assertEqual(int(status["CapBnd"], 16), 0)
        self.assert_refused(gateway.post(bash("true")), 503, "cutover_missing")

        smoke = site.cli("smoke", "--worker", worker.url, "--json")
        self.assertEqual(
            (smoke.returncode, json.loads(smoke.stdout)["status"]), (0, "GO"), smoke.stdout
        )
        site.cut_over(smoke=["record", "smoke", site.file(smoke.stdout)])
        self.assertEqual(gateway.health()["status"], "GO")
        assert_statuses_map(self, gateway, supervisor)
        self.assertIn("5 signatures", site.must("ledger", "verify"))
        supervisor.assert_nothing_remains()


@guest_only
class Acceptance(NetworkScenario):
    @deadline(1500)
    def test_the_whole_matrix_passes_with_nothing_skipped(self):
        make_users()
        supervisor = self.start_on(self.host, config=SOCKET_GROUP)
        orgs = {ORG: {"profiles": ["default", "default+probe"]}}
        site = Site(self, supervisor.manifest, {"orgs": orgs})
        worker = site.start_worker(supervisor)
        gateway = site.start_gateway(worker.url)
        smoke = site.must("smoke", "--worker", worker.url, "--json")
        site.cut_over(smoke=["record", "smoke", site.file(smoke)])
        done, record = site.accept(gateway, *machine.units().glob("sandbox-*.service"))
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertEqual({found["verdict"] for found in record["findings"]}, {"passed"})
        self.assert_result(record, passed=True, development=False)
