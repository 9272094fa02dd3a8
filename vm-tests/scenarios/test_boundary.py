"""The traps of bubblewrap and the kernel that the boundary is built around, one scenario each.

The battery (`selftest`) goes through every denial; these show why the design is as it is.
"""

import errno
import os
import signal

from harness import (
    Scenario,
    bash,
    command,
    exec_argv,
    guest_only,
    host_only,
    kernel,
    needs_root,
    python,
    wait_for,
)

SECRET = "planted-in-the-daemon"
ATTEMPT = """
import ctypes, errno, os
def attempt(call, *args):
    try:
        call(*args)
        print('allowed')
    except OSError as error:
        print(errno.errorcode[error.errno])
"""


class Inside(Scenario):
    settings = {"env": {"PLANTED": SECRET}}

    def attempts(self, *calls, **fields):
        code = ATTEMPT + "".join(f"attempt({call})\n" for call in calls)
        return self.run_ok(python(code, **fields))["stdout"].split()

    def test_the_shell_cannot_be_read_or_killed(self):
        calls = ["open, '/proc/1/mem'", "open, '/proc/1/environ'", "open, '/proc/1/fd/1', 'w'"]
        self.assertEqual(self.attempts(*calls), ["EACCES"] * 3)
        script = "kill -KILL 1; kill -STOP 1; kill -TERM 1; echo $PPID; exit 7"
        self.assert_result(self.supervisor.run(bash(script)), status="ok", stdout="1\n", exitCode=7)

    def test_the_root_dev_and_the_runtime_are_read_only(self):
        folders = ["/", "/dev/", "/etc/", "/usr/", "/workspace/", "/workspace/input/"]
        refusals = self.attempts(*(f"os.mkdir, '{folder}new'" for folder in folders))
        self.assertEqual(refusals, ["EROFS"] * len(folders))

    def test_nothing_of_the_daemons_is_inherited(self):
        script = "env; cat /proc/*/cmdline /proc/*/environ; echo; ls /proc/$$/fd | xargs; :"
        seen = self.run_ok(bash(script, allow=["env", "cat", "ls", "xargs", "echo"]))["stdout"]
        self.assertNotIn(SECRET, seen)
        self.run_ok(exec_argv(["ls", "/proc/self/fd"]), stdout="0\n1\n2\n3\n")  # 3 is the listing

    def test_runtimes_are_told_the_limits_and_not_the_hosts_size(self):
        two = min(2, len(os.sched_getaffinity(0)))
        for profile, threads in [("default", "1"), ("roomy", str(two))]:
            result = self.run_ok(exec_argv(["env"], profile=profile))
            env = dict(line.split("=", 1) for line in result["stdout"].splitlines())
            self.assert_result(env, OMP_NUM_THREADS=threads, LANG="C.UTF-8", PYTHONUNBUFFERED="1")
            self.assertIn("-XX:ActiveProcessorCount=", result["stdout"])

    def test_the_core_limit_stays_at_one_byte(self):
        script = "ulimit -c 0 && grep core /proc/self/limits"
        self.assertRegex(self.run_ok(bash(script, allow=["grep"]))["stdout"], r"size +1 +1 +bytes")

    def test_every_sandbox_gets_the_whole_filter(self):
        """The filter is read from a descriptor's offset; clone3 must look absent, not forbidden."""
        ioctl, unshare = {"x86_64": (16, 272), "aarch64": (29, 97)}[os.uname().machine]
        calls = ["435, 0, 0", f"{unshare}, 0", f"{ioctl}, 0, 0x100005412, 0"]  # TIOCSTI, bit 32 set
        script = "".join(f"syscall({call}) == -1 and print $! + 0, ' ';" for call in calls)
        for _ in range(4):
            answers = self.run_ok(exec_argv(["perl", "-e", script]))["stdout"].split()
            self.assertEqual([*map(int, answers)], [errno.ENOSYS, errno.EPERM, errno.EPERM])

    def test_the_allowlist_binds_children(self):
        result = self.run_ok(bash("true; /usr/bin/id >/dev/null; echo $?", allow=["id"]))
        self.assertEqual(result["stdout"], "0\n")
        if not result["landlock"]["available"]:
            self.skipTest("this kernel has no Landlock")
        self.run_ok(bash("/usr/bin/id; echo $?"), stdout="126\n")

    @guest_only
    def test_the_writable_roots_are_noexec(self):
        table = self.run_ok(exec_argv(["cat", "/proc/self/mountinfo"]))["stdout"]
        options = {row[4]: row[5].split(",") for row in map(str.split, table.splitlines())}
        roots = [f"/workspace/{root}" for root in ("input", "output", "tmp", "logs")]
        for point in [*roots, "/tmp", "/dev/shm"]:
            self.assertLessEqual({"nosuid", "nodev", "noexec"}, set(options[point]), point)

    @host_only
    def test_a_parked_sandbox_holds_nothing_of_an_earlier_operation(self):
        supervisor = self.start_supervisor(config={"pool": {"min": 1, "max": 1}})
        look = "find . /tmp ~ /dev/shm -mindepth 1 -printf '%f\\n' | sort -u"
        script = f"set -eo pipefail; {look}; echo --; touch ./a /tmp/b ~/c /dev/shm/d; {look}"
        for _ in range(4):
            wait_for(lambda: supervisor.metrics()["sandbox_parked"], "the pool to fill")
            result = supervisor.run(bash(script, allow=["find", "sort", "touch"]))
            self.assert_ok(result, stdout="--\na\nb\nc\nd\n", stderr="")
        self.assertEqual(supervisor.metrics()['sandbox_starts_total{start="warm"}'], 4)


class Outside(Scenario):
    def start_sleep(self, supervisor):
        request = bash("echo here >mark; exec sleep 600", allow=["sleep"])
        answer = supervisor.submit(request)
        self.addCleanup(lambda: (supervisor.cancel(request), answer.result()))
        return request, answer, supervisor.wait_for_program("sleep")

    def test_a_parked_sandbox_writes_to_its_own_workspace(self):
        supervisor = self.start_supervisor(config={"pool": {"min": 1, "max": 1}})
        self.assert_ok(supervisor.run(exec_argv(["true"])))

        def used_a_parked_one():
            wait_for(supervisor.footprint.parked, "the pool to fill")
            supervisor.assert_nothing_remains()
            parked = {process.pid for process in supervisor.footprint.processes()}
            request, answer, sleep = self.start_sleep(supervisor)
            self.assertEqual((supervisor.workspace(sleep) / "output/mark").read_text(), "here\n")
            supervisor.cancel(request)
            answer.result()
            return sleep.parent in parked

        wait_for(used_a_parked_one, "a warm start")

    @needs_root
    def test_each_operation_has_a_host_uid_and_a_workspace_of_its_own(self):
        supervisor = self.supervisor
        request, answer, sleep = self.start_sleep(supervisor)
        uid, workspace = sleep.uid(), supervisor.workspace(sleep)
        neighbour = self.run_ok(exec_argv(["true"]))["observed"]["hostUid"]
        self.assertIn(uid, supervisor.uids)
        self.assertNotEqual(uid, neighbour)

        def may(who, test, path):
            switch = ["setpriv", f"--reuid={who}", f"--regid={who}", "--clear-groups"]
            probe = command(*switch, "test", test, ".", cwd=path, check=False)
            self.assertEqual(probe.stderr, "")
            return probe.returncode == 0

        self.assertTrue(may(uid, "-x", workspace))
        self.assertFalse(may(neighbour, "-x", workspace))
        for parent in workspace.parents[:3]:
            self.assertFalse(may(uid, "-w", parent), parent)
        supervisor.cancel(request)
        self.assertEqual(answer.result()["observed"]["hostUid"], uid)

    @host_only
    def test_a_killed_shell_is_a_fault_and_no_exit_status(self):
        _, answer, sleep = self.start_sleep(self.supervisor)
        os.kill(sleep.parent, signal.SIGKILL)
        self.assert_result(answer.result(), status="error", reason="handler_failed", exitCode=None)
        self.assertIsNone(kernel.process(sleep.pid))

    @guest_only
    def test_the_evidence_gives_the_limits_that_the_cgroup_has(self):
        request, answer, sleep = self.start_sleep(self.supervisor)
        cgroup = sleep.cgroup()
        kept = {file.name: file.read_text().strip() for file in cgroup.glob("*.max")}
        self.assertEqual(kept["memory.swap.max"], "0")
        self.assertEqual((cgroup / "memory.oom.group").read_text(), "1\n")
        self.supervisor.cancel(request)
        limits = answer.result()["limits"]
        self.assert_result(
            limits,
            pidsMax=int(kept["pids.max"]),
            memoryMaxBytes=int(kept["memory.max"]),
            cpuMax=kept["cpu.max"],
        )
        io = "{major}:{minor} rbps={rbps} wbps={wbps} riops={riops} wiops={wiops}"
        self.assertEqual([io.format(**disk) for disk in limits["ioMax"]], [kept["io.max"]])
        self.assertFalse(cgroup.exists())

    @guest_only
    def test_a_limit_that_was_changed_meanwhile_is_not_signed_as_ok(self):
        _, answer, sleep = self.start_sleep(self.supervisor)
        (sleep.cgroup() / "pids.max").write_text("4000")
        os.kill(sleep.pid, signal.SIGTERM)
        self.assert_result(answer.result(), status="error", reason="handler_failed")
        self.assertIn("limits were changed", self.supervisor.log())
