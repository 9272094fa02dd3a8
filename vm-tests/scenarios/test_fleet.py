"""Two gateways, PostgreSQL, HAProxy and three hosts, with TLS to the workers and the database."""

import signal

from harness import (
    NO_POOL,
    ORG,
    Api,
    Scenario,
    bash,
    exec_argv,
    fresh,
    host_only,
    in_background,
    needs,
    run_path,
    wait_for,
)
from harness.servers import INITDB, Haproxy, Postgres, certificate
from harness.site import Site


@host_only
@needs("haproxy", "openssl", INITDB)
class Fleet(Scenario):
    def setUp(self):
        postgres = Postgres()
        self.addCleanup(postgres.close)
        self.site = Site(self, gateway=postgres.new_ledger())
        self.cert, self.key = certificate(self.folder())
        self.hosts, self.workers = {}, {}
        self.haproxy = Haproxy(self, self.cert)
        self.add_hosts("host-a", "host-b", "host-c")
        self.one, self.two = (
            self.site.start_gateway(self.haproxy.url, "--development") for _ in "12"
        )

    def add_hosts(self, *names):
        for name in names:
            self.hosts[name] = self.start_supervisor(config=NO_POOL)
            flags = ("--name", name, "--tls-cert", self.cert, "--tls-key", self.key)
            self.workers[name] = self.site.start_worker(self.hosts[name], *flags)
        self.haproxy.serve({name: worker.port for name, worker in self.workers.items()})

    def holders(self, run):
        return [name for name, host in self.hosts.items() if host.artifacts(run)]

    def new_runs(self, count):
        """Runs that each hold their own name in a file, with the host of each."""
        runs = {}
        for run in (fresh("run") for _ in range(count)):
            self.one.upload(run, "name", run.encode())
            (runs[run],) = self.holders(run)
        return runs

    def runs_on_every_host(self):
        runs = self.new_runs(12)
        while set(runs.values()) != set(self.hosts) and len(runs) < 200:
            runs |= self.new_runs(1)
        self.assertEqual(set(runs.values()), set(self.hosts))
        return runs

    def assert_goes_on(self, run, host):
        sent = bash("cat /workspace/input/name > copy", allow=["cat"], run=run, inputs=["name"])
        self.assert_ok(self.two.run(sent))
        self.assertEqual(self.one.download(run, "copy"), run.encode())
        self.assertEqual({event["host"] for event in self.one.events(sent)}, {host})
        self.assertEqual(self.holders(run), [host])

    def test_the_lists_cover_every_host_and_name_one_that_is_away(self):
        runs, listed, after = self.runs_on_every_host(), [], ""
        while after is not None:
            page = self.two.get(f"/v1/sandbox/runs?limit=5&after={after}").expect(200).json
            listed += [(run["runId"], run["host"]) for run in page["runs"]]
            after = page["next"]
        self.assertEqual(listed, sorted(runs.items()))
        for run in {host: run for run, host in runs.items()}.values():
            self.one.post(bash("while :; do :; done", run=run, timeoutMs=50)).expect(408)
        self.workers["host-b"].stop(signal.SIGKILL)
        operations = self.two.get("/v1/sandbox/ops").expect(200).json
        self.assertEqual(
            {failure["host"] for failure in operations["failures"]}, {"host-a", "host-c"}
        )
        self.assertEqual(operations["unreachableHosts"], ["host-b"])

    def test_a_run_meets_its_files_also_after_a_host_is_added(self):
        runs = self.runs_on_every_host()
        for source, host in list(runs.items())[:6]:
            sent = bash("echo > made", inputs=[{"path": "name", "run": source}])
            self.assert_ok(self.two.run(sent))
            self.assertEqual(self.holders(sent["runId"]), [host])
        for early in (bash("true") for _ in range(6)):
            self.assertEqual(self.one.cancel(early), "unknown")
            self.assert_refused(self.two.post(early), 409, "cancelled")
        near = next(iter(runs))
        far = next(run for run in runs if runs[run] != runs[near])
        apart = self.one.post(bash("true", run=near, inputs=[{"path": "name", "run": far}]))
        self.assert_refused(apart, 400, "invalid_request", "args.inputs")

        balancer = Api(self.haproxy.port, self.workers["host-a"].headers)

        def hashes_elsewhere(run):
            answer = balancer.request(
                "GET", "/v1/sandbox/host", None, {"X-Sandbox-Run": f"{ORG}/{run}"}
            )
            return answer.expect(204).headers["X-Sandbox-Host"] != runs[run]

        self.assertFalse(any(map(hashes_elsewhere, (near, far))))
        runs |= self.new_runs(36)
        self.add_hosts("host-d")
        moved = list(filter(hashes_elsewhere, runs))
        self.assertTrue(moved, "no run would have moved, so this shows nothing")
        for run in [near, far, *moved[:6]]:
            self.assert_goes_on(run, runs[run])
        wait_for(lambda: "host-d" in self.new_runs(1).values(), "a run on the new host")
        self.site.must("ledger", "verify")

    def test_killing_a_worker_fails_its_own_runs_alone_and_runs_nothing_twice(self):
        runs = {host: run for run, host in self.runs_on_every_host().items()}
        count = "echo ran >> /workspace/state/count; exec sleep 600"
        sent = {
            host: bash(count, allow=["sleep"], run=run, state=True) for host, run in runs.items()
        }
        calls = {host: in_background(self.one.post, dispatch) for host, dispatch in sent.items()}
        for host in self.hosts.values():
            host.wait_for_program("sleep")

        self.workers["host-a"].stop(signal.SIGKILL)
        self.assert_refused(calls["host-a"].result(), 502, "worker_unavailable")
        lost = runs["host-a"]
        for response in [
            self.two.post(sent["host-a"]),
            self.two.post(later := exec_argv(["true"], run=lost)),
            self.two.artifact("GET", lost, "name"),
            self.two.artifact("PUT", lost, "more", b"x"),
        ]:
            self.assert_refused(response, 503, "run_host_unavailable")
        for host in ("host-b", "host-c"):
            self.assertEqual(self.two.cancel(sent[host]), "cancelled")
            self.assert_refused(calls[host].result(), 409, "cancelled")
            self.assert_goes_on(runs[host], host)
            self.assertIsNone(self.hosts[host].state(sent["host-a"]))
        wait_for(
            lambda: all(self.one.post(bash("true")).status == 200 for _ in range(8)), "new runs"
        )

        # A balancer that no longer knows the host sends its runs to another, which refuses them.
        ports = {name: worker.port for name, worker in self.workers.items()}
        self.haproxy.serve({name: port for name, port in ports.items() if name != "host-a"})
        self.assert_refused(self.two.artifact("GET", lost, "name"), 503, "run_host_unavailable")

        self.workers["host-a"].start()
        self.haproxy.serve(ports)
        self.assertEqual(self.two.cancel(sent["host-a"]), "cancelled")
        self.assert_refused(self.two.post(sent["host-a"]), 409, "cancelled")
        self.assertEqual(self.one.trail(sent["host-a"]), ["requested", "failed", "cancelled"])
        self.assertEqual(self.one.get(f"{run_path(lost)}/state/count").body, b"ran\n")
        self.assert_ok(self.one.run(later))
        self.assert_goes_on(lost, "host-a")
