"""Each required primitive, when it is taken from the guest, makes health NO_GO and is named."""

import shutil
import sys
from pathlib import Path

from harness import (
    MIB,
    NO_POOL,
    Scenario,
    command,
    exec_argv,
    fresh,
    guest_only,
    slow,
    wait_for,
)
from harness.settings import merged

CONTROLLERS = ("cpu", "io", "memory", "pids")
NAMESPACES = ("user", "mnt", "pid", "ipc", "uts", "cgroup", "net")
# Runs a command for which PR_SET_SECCOMP gives EINVAL, as on a kernel without filters.
WITHOUT_SECCOMP = """
import ctypes, errno, os, struct, sys
LOAD, IF_EQUAL, RETURN, SET_SECCOMP = 0x20, 0x15, 0x06, 22
prctl = {"x86_64": 157, "aarch64": 167}[os.uname().machine]
rules = [
    (LOAD, 0, 0, 0), (IF_EQUAL, 0, 3, prctl), (LOAD, 0, 0, 16), (IF_EQUAL, 0, 1, SET_SECCOMP),
    (RETURN, 0, 0, 0x50000 | errno.EINVAL), (RETURN, 0, 0, 0x7FFF0000),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
program = struct.pack("HP", len(rules), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(SET_SECCOMP, ctypes.c_ulong(2), program) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@guest_only
class Missing(Scenario):
    settings = {"config": NO_POOL}

    def assert_no_go(self, supervisor, name, words):
        """Waits, because health proves the primitives again at most once a second."""

        def failure():
            checks = supervisor.health()["checks"]
            failed = (c for c in checks if not c["ok"] and c["name"] == name)
            return next((c for c in failed if words in f"{c['detail']} {c['fix']}"), None)

        self.assertTrue(wait_for(failure, f"health to name {name}: {words}", 30)["fix"])
        self.assertEqual(supervisor.health()["status"], "NO_GO")
        self.assert_refused(supervisor.post(exec_argv(["true"])), 503, "host_not_ready")

    def start_without(self, name, words, **settings):
        supervisor = self.start_supervisor(**merged(self.settings, settings))
        self.assert_no_go(supervisor, name, words)
        supervisor.stop()

    def cgroup(self, controllers):
        """A new cgroup that has just these."""
        parent = Path("/sys/fs/cgroup", fresh("primitives"))
        (parent / "root").mkdir(parents=True)
        self.addCleanup(command, "find", parent, "-depth", "-type", "d", "-delete")
        for folder in parent.parent, parent:
            (folder / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in controllers))
        return parent / "root"

    def test_each_namespace_on_a_running_daemon(self):
        supervisor = self.supervisor
        for kind in NAMESPACES:
            limit = Path(f"/proc/sys/user/max_{kind}_namespaces")
            before = limit.read_text()
            try:
                limit.write_text("0")
                self.assert_no_go(supervisor, "namespaces", f"user.max_{kind}_namespaces")
            finally:
                limit.write_text(before)
        wait_for(lambda: supervisor.health()["status"] == "GO", "health to recover")

    def test_bubblewrap(self):
        self.start_without("bwrap", "/no/bwrap", config={"bwrap": "/no/bwrap"})

    @slow
    def test_a_bubblewrap_that_is_too_old(self):
        old = self.folder() / "bwrap"
        version = command("bwrap", "--version").stdout.strip().encode()
        program = Path(shutil.which("bwrap")).read_bytes()
        old.write_bytes(program.replace(version, b"bubblewrap 0.11.0".ljust(len(version))))
        old.chmod(0o755)
        self.start_without("bwrapVersion", "0.11.0", config={"bwrap": old})

    @slow
    def test_each_controller(self):
        for missing in CONTROLLERS:
            root = self.cgroup(set(CONTROLLERS) - {missing})
            config = {"cgroupRoot": root}
            self.start_without("cgroup", f"controllers: {missing}", config=config, systemd=False)

    def test_delegation(self):
        self.start_without("cgroup", "not delegated", unit=["Delegate=no"])

    @slow
    def test_cgroup_kill(self):
        """No kernel here lacks it, so the daemon's branch is covered by a folder without it."""
        root = self.cgroup(CONTROLLERS)
        supervisor = self.start_supervisor(config={"cgroupRoot": root, **NO_POOL}, systemd=False)
        (branch,) = root.glob("sandboxes-*")
        supervisor.stop()
        command("mount", "--mkdir", "-t", "tmpfs", "none", branch)
        self.addCleanup(command, "umount", "--lazy", branch)
        self.assert_no_go(supervisor.start(), "cgroupKill", "cgroup.kill")

    @slow
    def test_seccomp(self):
        wrapper = [sys.executable, self.folder() / "without_seccomp.py"]
        wrapper[1].write_text(WITHOUT_SECCOMP)
        self.start_without("seccomp", "CONFIG_SECCOMP_FILTER", wrapper=wrapper)

    def test_project_quotas(self):
        self.start_without("quota", "prjquota", quotas=False, config={"disk": {"imageBytes": 0}})

    @slow
    def test_quotas_that_count_but_do_not_stop(self):
        disk = self.disk(2048 * MIB, options="pqnoenforce")
        self.start_without("quotaEnforced", "went past its quota", disk=disk)

    @slow
    def test_a_uid_for_each_operation(self):
        self.start_without("hostUid", "CAP_SETUID", unit=["CapabilityBoundingSet=~CAP_SETUID"])

    @slow
    def test_the_core_limit(self):
        self.start_without("coreLimit", "LimitCORE", unit=["LimitCORE=0"])

    def test_landlock_switched_off(self):
        self.start_without("landlock", "switched off", config={"landlock": False})
