"""Programs that other sandboxes broke, through the command line: a scenario for each case."""

import json
import re
import subprocess

from harness import Scenario, exec_argv, fresh, host_only, machine, needs, slow


@host_only
class Reported(Scenario):
    def printed(self, case):
        options = ["--development", "--profile", case["profile"], "--timeout", "240"]
        allowed = [word for path in case.get("allow", []) for word in ("--allow", path)]
        if "stdinFile" in case:
            return self.from_artifact(case)
        argv = [machine.binary(), "run", "--socket", self.supervisor.socket, *options]
        argv += [*(allowed or ["--allow-all"]), "--", *case["argv"]]
        stderr = subprocess.STDOUT if case.get("mergeStreams") else subprocess.PIPE
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, text=True
        )
        return done.stdout, done.stderr

    def from_artifact(self, case):
        run = fresh("run")
        self.supervisor.upload(run, "stdin", case["stdinFile"].encode())
        fields = {"run": run, "profile": case["profile"], "stdinFrom": "stdin", "allowAll": True}
        result = self.supervisor.run(exec_argv(case["argv"], **fields))
        return result["stdout"], result["stderr"]


def scenario(case):
    @needs(*case.get("needs", []))
    def test(self):
        for _ in range(case.get("repeat", 1)):
            stdout, stderr = self.printed(case)
            self.assertEqual(stdout, case["stdout"], stderr)

    return slow(test) if case.get("slow") else test


for case in json.loads((machine.TESTS / "cases/reported.json").read_text())["cases"]:
    setattr(Reported, "test_" + re.sub(r"\W+", "_", case["name"].lower()), scenario(case))
