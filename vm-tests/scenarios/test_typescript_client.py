"""The TypeScript client against a real daemon."""

from harness import MIB, Scenario, command, host_only, needs
from harness.clients import (
    CLIENT_ENV,
    TYPESCRIPT,
    TYPESCRIPT_BUILD,
    assert_a_killed_client_leaves_nothing,
    first_snippet,
)


@host_only
@needs("node", TYPESCRIPT_BUILD)
class TypeScript(Scenario):
    settings = {"config": {"store": {"runMaxBytes": 16 * MIB}}}

    def test_its_own_tests(self):
        env = {
            "HUMANWORK_SANDBOX_SUPERVISOR_SOCK": str(self.supervisor.socket),
            "MANIFEST": str(self.supervisor.manifest_file),
        }
        script = TYPESCRIPT / "test/daemon.js"
        done = command("node", "--test-reporter=tap", script, cwd=self.folder(), env=env)
        self.assertRegex(done.stdout, r"# pass [1-9]")

    def test_a_private_daemon_cleans_up_after_a_sigkill_of_its_client(self):
        code = f"""const {{ Client }} = await import("{TYPESCRIPT_BUILD}");
            await new Client({{ development: true }}).files.write("f", "x");
            console.log("ready");
            setTimeout(() => {{}}, 600_000);"""
        assert_a_killed_client_leaves_nothing(self, ["node", "--input-type=module", "-e", code])

    @needs("python3:matplotlib")
    def test_the_first_snippet_fetches_its_plot_from_a_private_daemon(self):
        here, temporary = self.folder(), self.folder()
        snippet = first_snippet("docs/clients.md", "ts")
        self.assertEqual(snippet, first_snippet("clients/typescript/README.md", "ts"))
        (here / "node_modules").mkdir()
        (here / "node_modules/sandbox-supervisor").symlink_to(TYPESCRIPT)
        env = {"TMPDIR": str(temporary), "HUMANWORK_SANDBOX_SUPERVISOR_SOCK": str(here / "none")}
        command("node", "--input-type=module", stdin=snippet, cwd=here, env=CLIENT_ENV | env)
        self.assertEqual((here / "plot.png").read_bytes()[:4], b"\x89PNG")
        self.assertEqual(list(temporary.iterdir()), [])
