"""A hello world of each of Debian's languages and tools ends the same way inside as outside."""

import json
import os
import re
import shutil

from harness import Scenario, bash, command, host_only, machine, needs, slow

JAVAS_NOTE = re.compile(r"(?m)^Picked up JAVA_TOOL_OPTIONS: .*\n")


@slow
@host_only
class Hello(Scenario):
    def outside(self, script):
        """As an ordinary user, in an empty folder."""
        folder, user = self.folder(), "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(folder, user)
        clean = ["env", "-i", "PATH=/usr/bin", "LANG=C.UTF-8", f"HOME={folder}"]
        done = command(*clean, "bash", "-c", script, user=user, cwd=folder, check=False)
        return done.returncode, done.stdout, done.stderr

    def inside(self, script):
        result = self.supervisor.run(bash(script, profile="build", allowAll=True, outputs=[]))
        self.assert_result(result, status="ok")
        return result["exitCode"], result["stdout"], JAVAS_NOTE.sub("", result["stderr"])


def scenario(case):
    @needs(f"/usr/bin/{case['needs']}")
    def test(self):
        code, stdout, stderr = expected = self.outside(case["script"])
        self.assertTrue(code == 0 and "42" in stdout, f"it fails outside: {stdout}{stderr}")
        self.assertEqual(self.inside(case["script"]), expected)

    return test


for case in json.loads((machine.TESTS / "cases/hello.json").read_text())["cases"]:
    name = re.sub(r"\W+", "_", case["name"].lower().replace("+", "p"))
    setattr(Hello, f"test_{name}", scenario(case))
