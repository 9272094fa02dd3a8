"""The examples that work in live sandboxes, run as their README says."""

import re

from harness import Scenario, deadline, host_only, machine, needs
from test_examples import example

DOWNLOADS = machine.TOOLS / "downloads"
PROJECT = str(DOWNLOADS / "cachetools-2.0.1.tar.gz")


@host_only
@deadline(900)
class LiveExamples(Scenario):
    @needs("/usr/bin/git", PROJECT)
    def test_a_real_project_is_mended(self):
        folder = self.folder()
        output = example(self.supervisor, "fix_project", DOWNLOADS, "--output", folder)
        codes = "".join(re.findall(r"\[exit code (\d+)\]", output))
        self.assertEqual(codes, "0" * 8 + "11" + "0" * 10, output)
        self.assertRegex(output, r"(?s)FAILED \(errors.*no attribute 'Mutable.*Ran 99 tests[^$]*OK")
        self.assertIn("+from collections.abc import", (folder / "fix.patch").read_text())

    @needs("python3:pandas", "python3:matplotlib")
    def test_a_conversation_with_pandas(self):
        plot = self.folder() / "plot.png"
        output = example(self.supervisor, "data_chat", "--output", plot)
        for said in ("(12, 2)", "HTML, with 4 rows", "KeyError: 'revenue'", "best quarter is 4"):
            self.assertIn(said, output)
        self.assertEqual(plot.read_bytes()[:4], b"\x89PNG")

    @needs("/usr/bin/git", "/usr/share/python-wheels", PROJECT)
    def test_eight_forks_try_a_patch_each(self):
        output = example(self.supervisor, "rollouts", DOWNLOADS)
        passed = re.findall(r"(?m)^(\S+): passes \(99 passed", output)
        self.assertEqual(
            passed, ["collections.abc.MutableMapping", "typing.MutableMapping"], output
        )
        self.assertEqual(output.count(": fails ("), 6, output)
