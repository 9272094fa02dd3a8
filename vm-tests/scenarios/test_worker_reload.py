"""A worker holds its host to a gateway's records, also once the host has reloaded."""

import json
import signal

from harness import NO_POOL, OPS, Scenario, bash, host_only, wait_for
from harness.signing_worker import digest
from harness.site import Site


def fingerprint(supervisor):
    health, manifest = supervisor.health(), supervisor.get("/v1/sandbox/manifest").json
    assets = {**health["assets"], "operationManifestHash": manifest["hash"]}
    parts = [part for pair in sorted(assets.items()) for part in pair]
    return digest("".join([*parts, health["supervisorBuildId"]]).encode())[7:23]


@host_only
class WorkerAfterAReload(Scenario):
    def test_the_record_of_the_manifest_before_no_longer_covers_the_host(self):
        supervisor = self.start_supervisor(config=NO_POOL)
        worker = Site(self, supervisor.manifest).start_worker(supervisor, "--name", "host-a")

        def send(records):
            return worker.request("POST", OPS, bash("true"), {"X-Sandbox-Records": records})

        send(before := fingerprint(supervisor)).expect(200)
        manifest = json.loads(supervisor.manifest_file.read_text())
        manifest["profiles"]["default"]["limits"]["stdioMaxBytes"] -= 1
        supervisor.manifest_file.write_text(json.dumps(manifest))
        supervisor.daemon.signal(signal.SIGHUP)
        refused = wait_for(lambda: (sent := send(before)).status != 200 and sent, "the reload")
        self.assert_refused(refused, 503, "cutover_missing")
        send(f"{before},{fingerprint(supervisor)}").expect(200)
