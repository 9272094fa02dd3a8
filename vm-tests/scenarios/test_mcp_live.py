"""MCP in a sandbox that lasts, and its tools for files."""

from functools import partial

from harness import Scenario, fresh, host_only, needs, run_path
from test_mcp import Agent


@host_only
class Handles(Scenario):
    def opened(self, agent):
        handle = agent.answer(agent.start("open_sandbox"))["structuredContent"]["sandbox"]
        self.addCleanup(Agent(self).call, "close_sandbox", sandbox=handle)
        return partial(agent.call, sandbox=handle)

    def test_the_shell_and_python_last_and_handles_are_apart(self):
        agent = Agent(self)
        call, other = self.opened(agent), self.opened(agent)
        call("shell", command="mkdir d; cd d; A=1; echo t >/tmp/t; sleep 600 &")
        said = call("shell", command="echo $PWD $A; jobs -r | wc -l")
        self.assertEqual(said, (False, "exit code 0\n--- stdout\n/workspace/state/d 1\n1", []))
        self.assertEqual(call("read_file", path="/tmp/t")[1], "t\n")
        self.assertEqual(call("python", code="import os; x = 41"), (False, "ok", []))
        failed, text, _ = call("python", code="1/0")
        self.assertTrue(failed and "ZeroDivisionError" in text, text)
        failed, text, _ = call("python", code="while True: pass", timeout_seconds=1)
        self.assertTrue(failed and "timeout_seconds" in text, text)
        said = call("python", code="print(os.getcwd()); x + 1")[1]
        self.assertEqual(said, "ok\n--- stdout\n/workspace/state\n--- value\n42")
        self.assertIn("NameError", other("python", code="x")[1])
        self.assertEqual(other("list_files")[1], "no files")
        self.assertIn("No `sandbox` was given", agent.call("list_files")[1])

    @needs("python3:matplotlib")
    def test_a_figure_is_an_image(self):
        code = "from matplotlib import pyplot\npyplot.plot([1, 2]); pyplot.show()"
        failed, text, images = self.opened(Agent(self))("python", code=code, timeout_seconds=600)
        self.assertEqual((failed, [image[1:4] for image in images]), (False, [b"PNG"]), text)

    def test_calls_run_side_by_side(self):
        agent = Agent(self)
        handle = self.opened(agent).keywords["sandbox"]
        meet = "touch {}.here; until set -- *.here; (($# == 3)); do sleep 0.1; done"
        for tool, field, more in (
            ("shell", "command", {"sandbox": handle}),
            ("run_code", "code", {"language": "bash"}),
        ):
            calls = [{field: meet.format(n), "timeout_seconds": 240, **more} for n in range(3)]
            started = [agent.start(tool, **call) for call in calls]
            self.assertEqual([agent.answer(id)["isError"] for id in started], [False] * 3)

    def test_a_handle_outlives_its_server_and_its_sandbox(self):
        first = Agent(self)
        handle = self.opened(first).keywords["sandbox"]
        first.call("shell", sandbox=handle, command="A=1; echo kept >f")
        first.process.communicate()
        call = partial(Agent(self).call, sandbox=handle)
        self.assertEqual(call("shell", command="echo $A")[1], "exit code 0\n--- stdout\n1")
        narrower = Agent(self, "--allow", "cat").call
        self.assertIn("other settings", narrower("list_files", sandbox=handle)[1])
        (listed,) = self.supervisor.get("/v1/sandbox/ops").json["operations"]
        self.supervisor.cli("close", "--development", f"{handle}/{listed['id']}").check_returncode()
        said = call("shell", command="cat f; echo A=$A")[1]
        self.assertIn("stdout\nkept\nA=\n[The sandbox had ended", said)
        self.assertFalse(call("close_sandbox")[0])
        self.assertIn("open_sandbox gives a new one", call("shell", command="true")[1])

    def test_only_the_operator_names_a_run(self):
        run = fresh("sandbox-a")
        agent = Agent(self, "--run", run)
        agent.call("write_file", path="f", content="1")
        self.assertIn("there is no sandbox", Agent(self).call("list_files", sandbox=run)[1])
        agent.call("shell", sandbox=run, command="printf 2 >>f")
        self.assertEqual(agent.call("read_file", path="f")[1], "12")
        agent.process.communicate()
        self.assertEqual(self.supervisor.get(run_path(run, "local") + "/state/f").body, b"12")


@host_only
class Files(Scenario):
    def test_edits_and_line_ranges(self):
        agent = Agent(self)
        call, edit = agent.call, partial(agent.call, "edit_file", path="f")
        call("run_code", language="bash", code="seq 50000 >f; mkfifo pipe")
        said = call("read_file", path="f", start_line=40000, end_line=40001)[1]
        self.assertEqual(said, "40000\t40000\n40001\t40001\n")
        self.assertRegex(
            call("read_file", path="f", start_line=2)[1], r"follows at start_line \d+\]$"
        )
        edits = [{"old_text": f"\n{n}\n", "new_text": f"\nline {n}\n"} for n in (2, 3, 4)]
        for id in [agent.start("edit_file", path="f", **each) for each in edits]:
            self.assertFalse(agent.answer(id)["isError"])
        self.assertIn("on the lines [2, 3, 4]", edit(old_text="line", new_text="row")[1])
        self.assertIn("3 place(s)", edit(old_text="line", new_text="row", replace_all=True)[1])
        said = call("read_file", path="f", end_line=4)[1]
        self.assertEqual(said, "1\t1\n2\trow 2\n3\trow 3\n4\trow 4\n")
        for tool, arguments, says in (
            ("edit_file", {"path": "f", "old_text": "absent", "new_text": ""}, "not in the file"),
            ("edit_file", {"path": "g", "old_text": "a", "new_text": ""}, "there is no file g"),
            ("read_file", {"path": "f", "start_line": 50001}, "fewer than 50001 lines"),
            ("read_file", {"path": "f", "start_line": 0}, "at least 1"),
            ("read_file", {"path": "pipe"}, "no regular file"),
            ("write_file", {"path": ".", "content": ""}, "is a folder"),
        ):
            failed, text, _ = call(tool, **arguments)
            self.assertTrue(failed and says in text, text)

    def test_what_is_installed_does_not_flood_a_listing(self):
        call = Agent(self).call
        script = """mkdir -p a/b/env/bin node_modules/x data src/1/2/3/4 empty
        touch a/b/env/{pyvenv.cfg,bin/python} node_modules/x/{1..300}
        touch data/{1..300} src/1/2/3/4/deep"""
        call("run_code", language="bash", code=script)
        listed = call("list_files")[1].splitlines()
        self.assertEqual(
            [line for line in listed if "data/" not in line or "entries" in line],
            [
                "empty/ (empty)",
                "node_modules/ (not listed)",
                "data/ (has 300 entries; list it for more)",
                "a/b/env/ (not listed)",
                "src/1/2/3/4/deep (0 bytes)",
            ],
        )
        self.assertIn("a/b/env/bin/python (0 bytes)", call("list_files", path="a/b/env")[1])
