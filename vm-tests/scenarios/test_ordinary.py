"""Everyday programs that break in other sandboxes: a scenario for each case in cases/."""

import json
import re

from harness import Scenario, exec_argv, machine, needs, slow_in_guest


class Ordinary(Scenario):
    pass


def scenario(case):
    @needs(*case["allow"])
    def test(self):
        fields = {}
        if "stdin" in case:
            fields["stdin"] = case["stdin"] * case.get("stdinRepeat", 1)
        result = self.supervisor.run(exec_argv(case["argv"], allow=case["allow"], **fields))
        self.assert_result(result, **case["expect"])
        self.assert_cleaned_up(result)

    return slow_in_guest(test) if case.get("slowInGuest") else test


for case in json.loads((machine.TESTS / "cases/ordinary.json").read_text())["cases"]:
    setattr(Ordinary, "test_" + re.sub(r"\W+", "_", case["name"].lower()), scenario(case))
