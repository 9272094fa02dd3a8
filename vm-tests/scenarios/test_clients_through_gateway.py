"""The clients, the commands and the long-job example, through a real gateway and worker."""

import json
import sys
from functools import cached_property

from harness import ORG, Scenario, cli, command, fresh, host_only, machine, needs
from harness.clients import CLIENT_ENV, TYPESCRIPT_BUILD
from harness.site import open_site

# isort: split
import sandbox_supervisor as sdk

NODE = f"""
import {{ Client }} from {json.dumps(TYPESCRIPT_BUILD)};
const sandbox = new Client(JSON.parse(process.argv[1]));
await sandbox.files.write("é/a", "stored");
console.log((await sandbox.run(["cat", "../input/é/a"], {{ inputs: ["é"] }})).stdout);
for (const options of [{{ timeoutMs: 50 }}, {{ profile: "roomy" }}]) {{
  const name = (error) => console.log(error.name, error.result?.status);
  await sandbox.run(["sleep", "600"], options).catch(name);
  await (await sandbox.stream(["sleep", "600"], options)).result().catch(name);
}}
"""


@host_only
class ThroughAGateway(Scenario):
    def setUp(self):
        self.site, self.worker, self.gateway = open_site(self, self.supervisor)
        self.keys = self.site.control / "trusted-keys.pem"

    @cached_property
    def flags(self):
        place = ["--url", self.gateway.url, "--token-file", self.site.file(self.site.token)]
        return [*place, "--org", ORG, "--public-key", self.keys, "--development"]

    @property
    def options(self):
        return {"url": self.gateway.url, "token": self.site.token, "org": ORG, "development": True}

    def test_a_long_job_is_seen_at_once_and_cancelled(self):
        example = machine.REPO / "examples/long_job/long_job.py"
        done = command(sys.executable, example, *self.flags, "--steps=1", env=CLIENT_ENV)
        # The job takes ten minutes, so its first line came long before its end.
        self.assertRegex(done.stdout, r"(?s)\Astep 1 of 600\n.*cancelled after [\d.]+ s\n\Z")

    def test_the_commands(self):
        here, run = self.folder(), fresh("run")
        (here / "in").write_text("file ")
        files = ["--input", here / "in", "--output", here, "--run", run]
        copy = ["--allow", "cat", "--", "bash", "-c", "cat ../input/in - >out; echo done"]
        done = cli("run", *self.flags, *files, *copy, stdin="x" * 300_000)
        self.assertEqual((done.returncode, done.stdout), (0, "done\n"), done.stderr)
        self.assertEqual((here / "out").read_text(), "file " + "x" * 300_000)
        listed = cli("artifact", "ls", *self.flags, "--run", run).stdout
        self.assertEqual(listed.split(), ["300005", "-", "out"])
        for flags, code in ((["--timeout", "50ms"], 124), (["--profile", "roomy"], 126)):
            done = cli("run", *self.flags, *flags, "--", "sleep", "600")
            self.assertEqual(done.returncode, code, done.stderr)
        served = [api.get("/v1/sandbox/openapi.json").json for api in (self.gateway, self.worker)]
        self.assertEqual([document["openapi"] for document in served], ["3.1.0"] * 2)

    def test_python(self):
        with sdk.Client(**self.options, pin_file=self.folder() / "pins") as sandbox:
            self.assertIn("guess: /usr/bin/ls", str(sandbox.run(["bash", "-c", "ls"])))
            with self.assertRaises(sdk.OperationTimedOut) as caught:
                sandbox.run(["sleep", "600"], timeout=0.05, id="slow")
            self.assertEqual(sandbox.progress("slow").result.raw, caught.exception.result.raw)
            self.assertRaises(sdk.OperationDenied, sandbox.run, ["true"], profile="roomy")
        with sdk.Client(**self.options | {"token": "wrong"}, verify=False) as sandbox:
            self.assertRaisesRegex(sdk.RequestRefused, "unauthorized", sandbox.run, ["true"])

    @needs("node", TYPESCRIPT_BUILD)
    def test_typescript(self):
        options = json.dumps(self.options | {"trustedKeys": self.keys.read_text()})
        said = command("node", "--input-type=module", "-e", NODE, options).stdout.splitlines()
        errors = ["OperationTimedOut timeout"] * 2 + ["OperationDenied undefined"] * 2
        self.assertEqual(said, ["stored", *errors])
