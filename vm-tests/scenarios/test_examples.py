"""The programs in examples/, run as their README says."""

import re
import sys

from harness import Scenario, command, deadline, machine, needs, slow_in_guest
from harness.clients import CLIENT_ENV
from harness.network import EGRESS, ORIGIN, NetworkScenario

EXAMPLES = machine.REPO / "examples"


def example(supervisor, name, *arguments):
    env = {**CLIENT_ENV, "HUMANWORK_SANDBOX_SUPERVISOR_SOCK": str(supervisor.socket)}
    mode = ["--development"] * supervisor.development
    script = EXAMPLES / name / f"{name}.py"
    return command(sys.executable, script, *mode, *arguments, env=env).stdout


@deadline(900)
class Examples(Scenario):
    @needs("python3:matplotlib")
    def test_the_data_job(self):
        plot = self.folder() / "plot.png"
        output = example(self.supervisor, "data_job", "--output", plot)
        self.assertIn("12 rows; sales changes by 9.93 per month", output)
        self.assertEqual(plot.read_bytes()[:4], b"\x89PNG")

    @needs("/usr/bin/gcc")
    def test_the_judge(self):
        verdicts = {
            "correct.c": "accepted, 20/20",
            "wrong.c": "wrong answer, 0/20",
            "loop.c": "time limit exceeded, 0/20",
            "crash.c": "runtime error, 0/20",
        }
        cpu_ms = 1000
        if machine.production():
            verdicts["hog.c"], cpu_ms = "memory limit exceeded, 0/20", 5000
        else:
            verdicts["flood.c"] = "output limit exceeded, 0/20"
        sources = [EXAMPLES / "judge/submissions" / name for name in verdicts]
        output = example(self.supervisor, "judge", f"--cpu-ms={cpu_ms}", *sources)
        rows = re.findall(r"(\S+): (.+), (\d+) ms, ([\d.]+) MiB", output)
        self.assertEqual({name: verdict for name, verdict, _, _ in rows}, verdicts)
        used = {name: (int(ms), float(mib)) for name, _, ms, mib in rows}
        self.assertGreaterEqual(used["loop.c"][0], cpu_ms * 0.9, output)
        self.assertTrue(used["wrong.c"][1] < 9 < used["correct.c"][1] < 64, output)

    @slow_in_guest
    @needs("/usr/bin/javac", "/usr/bin/node")
    def test_java_and_node_with_threads(self):
        expected = "java: 9592 primes below 100000\nnode: 9592 primes below 100000\n"
        self.assertEqual(example(self.supervisor, "threads"), expected)
        self.assertEqual(example(self.supervisor, "threads", "--profile=default"), expected)


@slow_in_guest
@deadline(1800)
@needs("/usr/bin/gcc", "/usr/bin/git", "/usr/bin/python3-config", "/usr/share/python-wheels")
class CodingAgent(NetworkScenario):
    changes = {"profiles": {"build": {"egress": EGRESS}}}

    def test_it_mends_a_project(self):
        command("/usr/bin/python3", EXAMPLES / "coding_agent/make_origin.py", self.host.site)
        output = example(self.supervisor, "coding_agent", f"http://{ORIGIN}")
        steps = ("Successfully installed fastsum-1.0", "1.0 != 1.5", "\nOK\n", "Coding Agent: Keep")
        self.assertRegex(output, "(?s)" + ".*".join(map(re.escape, steps)) + ".*1 file changed")
