"""A setting by which a payload could stop the host is NO_GO from the moment that it is made."""

from contextlib import contextmanager
from pathlib import Path

from harness import (
    NO_POOL,
    Scenario,
    exec_argv,
    guest_only,
    host_only,
    in_background,
    machine,
    needs_root,
    wait_for,
)

# An ordinary dispatch sets none of them off.
UNSAFE = [
    ("vm.panic_on_oom", "2", "kernelSettings"),
    ("vm.panic_on_oom", "1", "kernelSettings"),
    ("vm.overcommit_memory", "2", "kernelSettings"),
    ("kernel.hung_task_panic", "1", "kernelSettings"),
    ("kernel.panic_on_warn", "1", "kernelSettings"),
    ("kernel.warn_limit", "1000", "kernelSettings"),
    ("kernel.core_pattern", "@@/run/systemd/coredumpd/kernel", "coreLimit"),
]


def file_of(sysctl):
    return Path("/proc/sys", *sysctl.split("."))


@contextmanager
def setting(sysctl, value):
    before = file_of(sysctl).read_text()
    file_of(sysctl).write_text(value)
    try:
        yield
    finally:
        file_of(sysctl).write_text(before)


def check_of(supervisor, name):
    (check,) = (each for each in supervisor.health()["checks"] if each["name"] == name)
    return check


@guest_only
class Settings(Scenario):
    settings = {"config": NO_POOL}

    def wait_for_go(self, supervisor):
        wait_for(lambda: supervisor.health()["status"] == "GO", "health to recover")

    def test_each_stops_the_next_dispatch_until_it_is_mended(self):
        supervisor = self.supervisor
        for sysctl, value, name in (case for case in UNSAFE if file_of(case[0]).exists()):
            with self.subTest(sysctl=sysctl, value=value):
                with setting(sysctl, value):
                    refused = supervisor.post(exec_argv(["true"]))
                    self.assertIn(
                        name, self.assert_refused(refused, 503, "host_not_ready")["message"]
                    )
                    check = check_of(supervisor, name)
                self.assertFalse(check["ok"])
                self.assertIn(f"{sysctl} is {value}", check["detail"])
                self.assertIn(sysctl, check["fix"])
                self.wait_for_go(supervisor)
        self.run_ok(exec_argv(["true"]))

    def test_a_daemon_that_started_under_one_needs_no_restart(self):
        with setting("vm.panic_on_oom", "2"), setting("kernel.core_pattern", "@/run/dumps"):
            supervisor = self.start_supervisor(config=NO_POOL)
            self.assertEqual(supervisor.health()["status"], "NO_GO")
        self.wait_for_go(supervisor)
        self.assert_ok(supervisor.run(exec_argv(["true"])))

    def test_an_operation_that_waited_does_not_start_under_one(self):
        supervisor = self.start_supervisor(config={**NO_POOL, "admission": {"maxConcurrent": 1}})
        first = exec_argv(["sleep", "200"])
        running = in_background(supervisor.run, first)
        supervisor.wait_for_program("sleep")
        waiting = in_background(supervisor.run, exec_argv(["true"]))
        wait_for(lambda: supervisor.metrics()["sandbox_queued"], "it to wait")
        with setting("vm.panic_on_oom", "2"):
            supervisor.cancel(first)
            self.assert_result(running.result(), status="cancelled")
            self.assert_result(waiting.result(), status="error", reason="sandbox_setup_failed")

    def test_what_a_payload_cannot_set_off_leaves_the_host_go(self):
        with setting("kernel.panic_on_oops", "1"), setting("kernel.panic_on_rcu_stall", "1"):
            fix = wait_for(
                lambda: check_of(self.supervisor, "kernelSettings").get("fix"), "a warning"
            )
            self.assertEqual(self.supervisor.health()["status"], "GO")
        self.assertIn("panic_on_rcu_stall", fix)
        self.assertNotIn("panic_on_oops", fix)


@host_only
@needs_root
class AppArmor(Scenario):
    def test_health_gives_the_profile(self):
        """No kernel here has Ubuntu's rule. The mount that fakes it also stops sandboxes."""
        script = """mount -t tmpfs none /proc/sys/kernel &&
            echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns && exec "$@" """
        supervisor = self.start_supervisor(wrapper=["unshare", "--mount", "sh", "-c", script, "sh"])
        check = check_of(supervisor, "sandbox")
        self.assertFalse(check["ok"])
        self.assertIn(
            f'"{machine.binary().resolve()}" flags=(unconfined) {{ userns, }}', check["fix"]
        )
        self.assertIn("kernel.apparmor_restrict_unprivileged_userns=0", check["fix"])
