"""The bash that lasts in a live sandbox."""

from harness import host_only, needs
from harness.box import TOOL
from harness.live import InSandbox

SET_UP = """
cd /tmp; export A=1; B='x
y'; unset HOME; declare -A M=([k]=v); f() { echo "f$1"; }; alias hi='echo hi'
umask 077; set -o pipefail; shopt -s nullglob
"""
SHOW = 'pwd; printenv A; echo "$B" ${M[k]} ${HOME-unset} *.none; f 1; hi; umask; false | true'
SHOWN = ("/tmp\n1\nx\ny v unset\nf1\nhi\n0077\n", "", 1)
# Each says that it runs, and then never ends.
ENDLESS = [
    "echo ready; while :; do :; done",
    "g() { sh -c 'echo ready; exec sleep 901'; late=1; }; for i in 1 2; do g || late=2; done",
    "x=$(echo ready >&2; sleep 901)",
    "(echo ready; sleep 901; touch /tmp/late) | cat",
    "echo ready; read line",
    "echo ready; wait",
    "trap '' INT TERM; setsid -f sleep 901; sleep 901 & echo ready; cat",
]
SLEEPERS = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -c 'sleep 90[1]'"


class WithShell(InSandbox):
    def said(self, script, **options):
        result = self.box.shell(script, **options)
        return result.stdout, result.stderr, result.exit_code

    def begin(self, script):
        return self.start_until([TOOL, "shell", "main", script], "ready")


class Everywhere(WithShell):
    def test_state_lasts_over_calls_an_exit_and_a_cancel(self):
        self.assertEqual(self.said(SET_UP), ("", "", 0))
        self.assertEqual(self.said(SHOW), SHOWN)
        self.assertEqual(self.said("C=2; exit 3"), ("", "", 3))
        job = self.begin("echo ready; sleep 901; C=3")
        job.cancel()
        self.assertEqual(job.wait(check=False).reason, "cancelled")
        self.assertEqual(self.said(SHOW), SHOWN)
        self.assertEqual(self.said("echo $? $C"), ("1 2\n", "", 0))


@host_only
class Shell(WithShell):
    def test_it_survives_what_ends_or_blocks_a_shell(self):
        self.box.shell(SET_UP)
        for script, stdout, complaint, code in [
            ("set -e; false; echo late", "", "", 1),
            ("set -e", "", "", 0),
            ("false; echo on", "on\n", "", 0),
            ("echo 'open", "", "bash: .*unexpected EOF.*\n", 2),
            ("if true; then", "", "bash: .*syntax error.*\n", 2),
            ("cat", "", "", 0),
            ("no-such-program", "", "bash: no-such-program: command not found\n", 127),
            ("exec echo replaced", "replaced\n", "", 0),
            ("exec >/dev/null 2>&1; echo hidden", "", "", 0),
            ("kill -9 $$", "", "", 137),
            ("echo '!!' \"a!b\"", "!! a!b\n", "", 0),
            ("# nothing", "", "", 0),
            ("set -x; : traced; set +x", "", r"\++ : traced\n\++ set \+x\n", 0),
        ]:
            with self.subTest(script):
                result = self.box.shell(script)
                self.assertEqual((result.stdout, result.exit_code), (stdout, code))
                self.assertRegex(result.stderr, rf"\A{complaint}\Z")
                self.assertEqual(self.said(SHOW), SHOWN)

    def test_a_call_has_its_own_stdin_and_may_be_long(self):
        self.assertEqual(self.said("read a; cat; echo $a", stdin="1\n2\n"), ("2\n1\n", "", 0))
        self.box.shell(f"long={'é' * 100_000}; exit")
        self.assertEqual(self.box.shell('printf %s "$long"').stdout, "é" * 100_000)

    def test_jobs_last_and_stay_silent(self):
        self.assertEqual(self.said("sleep 900 & first=$!"), ("", "", 0))
        self.assertRegex(self.box.shell("jobs").stdout, r"\A\[1\]\+ +Running +sleep 900 &\n\Z")
        self.assertEqual(self.said("[ $! = $first ] && kill -9 %1; wait $first"), ("", "", 137))

    def test_a_cancel_ends_the_call_and_spares_older_jobs(self):
        self.box.shell("sleep 900 & older=$!")
        for script in ENDLESS:
            with self.subTest(script):
                job = self.begin(f"{script}; late=3\nlate=4")
                job.cancel()
                job.wait(check=False)
                after = f"echo ${{late-none}}; {SLEEPERS}; [ ! -e /tmp/late ] && kill -0 $older"
                self.assertEqual(self.said(after), ("none\n0\n", "", 0))

    def test_a_timeout_and_an_interrupt_keep_the_state(self):
        self.box.shell("kept=1")
        result = self.box.shell("while :; do :; done; kept=2", timeout=0.2, check=False)
        self.assertEqual(result.reason, "timeout")
        job = self.begin("echo ready; sleep 901; kept=3")
        job.signal(2)
        self.assertEqual(job.wait().exit_code, 130)
        self.assertEqual(self.said("echo $kept"), ("1\n", "", 0))

    def test_a_shell_that_will_not_stop_is_replaced(self):
        self.box.shell(SET_UP)
        job = self.begin("(kill -STOP $$; echo ready); A=2")
        job.cancel()
        job.wait(check=False)
        self.assertEqual(self.said(SHOW), SHOWN)

    def test_while_it_is_busy_a_call_runs_in_a_copy(self):
        self.box.shell(SET_UP)
        job = self.begin("echo ready; read A")
        self.assertEqual(self.said(SHOW), SHOWN)
        self.assertEqual(self.said("cd /; exit 4"), ("", "", 4))
        job.write("2\n")
        job.wait()
        self.assertEqual(self.said("echo $A $PWD"), ("2 /tmp\n", "", 0))
        self.assertEqual(self.said("echo ${A-unset}", session="other"), ("unset\n", "", 0))

    def test_a_call_does_not_show_its_script_to_pkill(self):
        script = "cat /proc/[0-9]*/cmdline | grep -ac 'need[l]e' # needle"
        self.assertEqual(self.box.shell(script).stdout, "0\n")

    def test_a_virtual_environment_stays_active(self):
        self.box.shell("python3 -m venv --without-pip /tmp/venv && source /tmp/venv/bin/activate")
        self.box.shell("exit")
        self.assertEqual(self.box.shell("command -v python").stdout, "/tmp/venv/bin/python\n")
        self.assertEqual(self.said("deactivate; echo ${VIRTUAL_ENV-gone}"), ("gone\n", "", 0))

    @needs("/usr/bin/busybox")
    def test_without_bash_it_is_sh(self):
        def call(script):
            result = self.box.run([TOOL, "shell", "plain", script], env={"PATH": "/tmp/bin"})
            return result.stdout, result.stderr, result.exit_code

        missing = "shell: Cannot start bash or sh: No such file or directory\n"
        self.assertEqual(call("true"), ("", missing, 127))
        self.box.shell("mkdir /tmp/bin && ln -s /usr/bin/busybox /tmp/bin/sh")
        self.assertEqual(call("cd /usr; export A=1; B=2; exit 3"), ("", "", 3))
        self.assertEqual(call("echo 'open")[2], 2)
        job = self.start_until([TOOL, "shell", "plain", "echo ready; read line; B=3"], "ready")
        job.cancel()
        job.wait(check=False)
        self.assertEqual(call("echo $PWD $A $B ${BASH_VERSION-sh}"), ("/usr 1 2 sh\n", "", 0))
