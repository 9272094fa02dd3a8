"""`args.allowAll`, and what a narrow list or an operator's own profile still refuses."""

from harness import Scenario, bash, exec_argv, fresh, host_only, python
from harness.api import run_path

ROOTS = [f"/workspace/{root}" for root in ("input", "output", "logs", "tmp", "state")]
WRITTEN = "printf '#!/bin/bash\necho ran' >$d/s; chmod +x $d/s; $d/s"
NOEXEC = """
mounts = (line.split() for line in open("/proc/self/mountinfo"))
print(*sorted(m[4] for m in mounts if "noexec" in m[5] and m[4].startswith(("/w", "/t", "/dev/s"))))
"""


def unlisted(argv, **fields):
    return exec_argv(argv, allowAll=True, **fields) | {"allowedExecutables": []}


class AnyProgram(Scenario):
    def test_what_it_wrote_or_was_given_starts(self):
        run = fresh("run")
        route = f"{run_path(run)}/artifacts/given?executable=true"
        self.supervisor.request("PUT", route, b"#!/bin/sh\necho given").expect(200, 201, 204)
        script = f"for d in {' '.join(ROOTS[1:])} /tmp; do {WRITTEN}; done"
        self.run_ok(bash(script, run=run, state=True, allowAll=True), stdout="ran\n" * 5)
        self.run_ok(unlisted(["/workspace/state/s"], run=run, state=True), stdout="ran\n")
        given = unlisted(["/workspace/input/given"], run=run, inputs=["given"])
        self.run_ok(given, stdout="given\n")

    def test_a_narrow_list_keeps_noexec_after_all_was_allowed(self):
        run = fresh("run")
        self.run_ok(python(NOEXEC, run=run, state=True, allowAll=True), stdout="\n")
        closed = " ".join(sorted([*ROOTS, "/tmp", "/dev/shm"])) + "\n"
        self.run_ok(python(NOEXEC, run=run, state=True, allowAll=False), stdout=closed)
        for folder in ".", "/tmp", "/var/tmp":
            refused = self.run_ok(bash(f"d={folder}; {WRITTEN}", allow=["chmod"]), exitCode=126)
            self.assertIn("Permission denied", refused["stderr"])


@host_only
class Judged(Scenario):
    settings = {"profiles": {"own": {"executables": ["/usr/bin"]}}}

    def test_the_daemon_judges_the_first_word(self):
        self.run_ok(unlisted(["/usr/sbin/nologin"]), exitCode=1)
        for argv, fields, reason in [
            (["/usr/sbin/absent"], {}, "executable_not_found"),
            (["/usr/sbin"], {}, "executable_not_found"),
            (["/usr/../bin/true"], {}, "executable_not_allowed"),
            (["/usr/sbin/nologin"], {"profile": "own"}, "executable_not_allowed"),
        ]:
            self.assert_result(self.supervisor.run(unlisted(argv, **fields)), reason=reason)

    def test_a_profile_without_the_entry_permits_only_what_it_lists(self):
        script = f"basename /a/b; /usr/sbin/nologin; echo $?; d=.; {WRITTEN}; echo $?"
        self.run_ok(unlisted(["bash", "-c", script], profile="own"), stdout="b\n126\n126\n")
        memfd = python("import os; os.memfd_create('a')", profile="own", allowAll=True)
        self.assertIn("[Errno 38]", self.run_ok(memfd, exitCode=1)["stderr"])

    def test_the_evidence_covers_it(self):
        for profile, breadth in ("default", "any_program"), ("own", "approved"):
            narrow = self.run_ok(exec_argv(["true"], profile=profile))
            wide = self.run_ok(exec_argv(["true"], profile=profile, allowAll=True))
            self.assertNotIn("allowAll", narrow["extensions"])
            self.assertEqual(wide["extensions"]["allowAll"], breadth)
            self.assertNotEqual(narrow["sandboxProfileHash"], wide["sandboxProfileHash"])

    def test_the_view_names_what_a_bare_name_may_stand_for(self):
        profiles = self.supervisor.get("/v1/sandbox/manifest").json["profiles"]
        self.assertIn("/usr/sbin/nologin", profiles["default"]["otherPrograms"])
        self.assertIn("/fallback/python", profiles["default"]["executables"])
        self.assertEqual(profiles["own"].get("otherPrograms", []), [])
        self.run_ok(exec_argv(["true"], allow=profiles["default"]["executables"]))
