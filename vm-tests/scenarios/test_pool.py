"""The pool follows demand within its bounds, and never hands out a dead or a stale sandbox."""

import hashlib
import json
import os
import signal

from harness import Scenario, exec_argv, host_only, machine, wait_for

WARM, COLD = (f'sandbox_starts_total{{start="{start}"}}' for start in ("warm", "cold"))


class Pool(Scenario):
    def assert_parks(self, supervisor, count, running=0):
        """By the daemon's own gauge, and by what the kernel has."""

        def counts():
            return supervisor.metrics()["sandbox_parked"], len(supervisor.footprint.parked())

        wait_for(lambda: counts() == (count, count + running), f"{count} to be parked")

    def hold(self, supervisor, count):
        """Starts operations that last, and returns the function that ends them."""
        requests = [exec_argv(["sleep", "600"]) for _ in range(count)]
        answers = [supervisor.submit(request) for request in requests]
        return lambda: [[*map(supervisor.cancel, requests)], [a.result() for a in answers]]

    def test_a_parked_sandbox_that_died_is_replaced(self):
        supervisor = self.start_supervisor()
        self.assert_parks(supervisor, 2)
        before = {process.pid: process.parent for process in supervisor.footprint.processes()}
        for shell in (pid for pid, parent in before.items() if parent != supervisor.pid):
            os.kill(shell, signal.SIGKILL)
        processes = supervisor.footprint.processes
        wait_for(lambda: before.keys().isdisjoint(p.pid for p in processes()), "the dead to go")
        self.assert_parks(supervisor, 2)
        self.assert_ok(supervisor.run(exec_argv(["true"])))
        self.assertEqual(supervisor.metrics()[WARM], 1)

    @host_only
    def test_it_grows_with_cold_starts_up_to_its_maximum_and_shrinks_when_idle(self):
        supervisor = self.start_supervisor(config={"pool": {"min": 0, "max": 2, "idleSeconds": 2}})
        self.assert_parks(supervisor, 0)
        for number, profile in enumerate(("default", "small", "roomy"), 1):
            self.assert_ok(supervisor.run(exec_argv(["true"], profile=profile)))
            self.assert_parks(supervisor, min(number, 2))
        self.assertEqual(supervisor.metrics()[COLD], 3)
        self.assert_parks(supervisor, 0)

    @host_only
    def test_it_counts_against_admission(self):
        config = {"pool": {"min": 3}, "admission": {"maxConcurrent": 3}}
        supervisor = self.start_supervisor(config=config)
        self.assert_parks(supervisor, 3)
        end = self.hold(supervisor, 2)
        self.assert_parks(supervisor, 1, running=2)
        end()
        self.assert_parks(supervisor, 3)

    @host_only
    def test_it_empties_when_a_pinned_file_changes(self):
        supervisor = self.new_supervisor()
        pin = hashlib.sha256(supervisor.manifest_file.read_bytes()).hexdigest()
        with supervisor.config_file.open("a") as config:
            config.write(f'\n[pins]\nmanifest = "sha256:{pin}"\n')
        self.assert_parks(supervisor.start(), 2)
        supervisor.manifest_file.write_text(supervisor.manifest_file.read_text() + "\n")
        self.assert_refused(supervisor.post(exec_argv(["true"])), 503, "host_not_ready")
        self.assert_parks(supervisor, 0)

    def test_a_runtime_file_that_was_replaced_is_seen_at_once(self):
        runtime = self.folder()
        (runtime / "tool/bin").mkdir(parents=True)
        files = {"/opt/tool/settings": runtime / "tool/settings", "/opt/alone": runtime / "alone"}
        for file in files.values():
            file.write_text("old\n")
        host = json.loads(machine.base_manifest().read_text())["runtimes"]["host"]
        own = [{"source": str(runtime / n), "target": f"/opt/{n}"} for n in ("tool", "alone")]
        changes = {"mounts": host["mounts"] + own, "path": [*host["path"], "/opt/tool/bin"]}
        supervisor = self.start_supervisor(manifest={"runtimes": {"host": changes}})
        for inside, file in files.items():
            self.assert_parks(supervisor, 2)
            file.with_name("new").write_text("new\n")
            file.with_name("new").rename(file)
            for _ in range(2):
                self.assert_ok(supervisor.run(exec_argv(["cat", inside])), stdout="new\n")
