"""The Python that lasts in a live sandbox."""

import json

from harness import MIB, host_only, needs
from harness.box import TOOL
from harness.live import InSandbox

ENDLESS = [
    "print('ready')\nwhile True: pass",
    "import os; os.system('echo ready; exec sleep 900')",
    "import asyncio; print('ready')\nwhile True: await asyncio.sleep(0.1)",
    "import time; print('ready')\nwhile True: time.sleep(0.1)",
]
RICH = """
class Rich:
    def __repr__(self): return "rich"
    def _repr_html_(self): return "<b>rich</b>"
    def _repr_png_(self): return b"picture", {}
    def _repr_latex_(self): raise ValueError
    def _repr_mimebundle_(self, **_): return {"application/json": {"a": 1}}
"""
POOL = """
import multiprocessing, pickle
class Point: x = 1
def double(number): return 2 * number
with multiprocessing.Pool(2) as pool:
    doubled = pool.map(double, [1, 2])
doubled, pickle.loads(pickle.dumps(Point())).x
"""


def events(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


class WithPython(InSandbox):
    def value(self, code, **options):
        result = self.box.python(code, **options)
        self.assertIsNone(result.error, result.error and result.error.traceback)
        return result.value

    def call(self, code):
        return [TOOL, "python", "main", "python3", code]


class Everywhere(WithPython):
    def test_it_remembers_and_reports_errors(self):
        self.assertIsNone(self.value("x = 41"))
        error = self.box.python("def f():\n    return x / 0\nf()").error
        self.assertEqual((error.name, error.message), ("ZeroDivisionError", "division by zero"))
        self.assertIn("line 2, in f\n    return x / 0\n", error.traceback)
        self.assertEqual(error.traceback.count("File "), 2, error.traceback)
        self.assertEqual(self.value("x + 1"), "42")


@host_only
class Python(WithPython):
    def test_the_last_expression(self):
        for code, value in [
            ("'é'", "'é'"),
            ("_ * 2  # ;", "'éé'"),
            ("'é';  # hidden", None),
            ("None", None),
            ("", None),
            ("if True:\n    1", None),
            ("import asyncio\nawait asyncio.sleep(0, 5)", "5"),
            ("asyncio.run(asyncio.sleep(0, 6))", "6"),
            (f"len('{'é' * 100_000}')", "100000"),
            (POOL, "([2, 4], 1)"),
        ]:
            with self.subTest(code[:50]):
                self.assertEqual(self.value(code), value)

    def test_no_error_ends_it(self):
        self.value("kept = 1")
        for code, name in [
            ("x = (", "SyntaxError"),
            ("raise SystemExit(3)", "SystemExit"),
            ("exit()", "SystemExit"),
            ("input()", "EOFError"),
            ("def r(): r()\nr()", "RecursionError"),
            ("class Bad:\n    def __repr__(self): raise KeyError\nBad()", "KeyError"),
        ]:
            with self.subTest(code):
                result = self.box.python(code)
                self.assertEqual((result.error.name, result.exit_code), (name, 0))
                self.assertNotIn("<kernel>", result.error.traceback)
        self.assertEqual(self.value("kept"), "1")

    def test_output_of_c_and_children_comes_in_order(self):
        code = "import ctypes, os\nprint(input(), end='')\nos.system('echo b; echo e >&2')\n"
        code += (
            "ctypes.PyDLL(None).puts(b'c' * 200_000)\ndisplay(1)\n!echo d\nos.write(1, b'\\xff');"
        )
        seen = events(self.box.run(self.call(code), stdin="a\n"))
        text = "".join(event.get("stdout", "|" * ("display" in event)) for event in seen)
        self.assertEqual(text, f"ab\n{'c' * 200_000}\n|d\n\ufffd")
        self.assertEqual("".join(event.get("stderr", "") for event in seen), "e\n")

    def test_a_flood_loses_its_middle_and_nothing_else(self):
        result = self.box.python("print('x' * 80_000_000, 'end'); 'y' * 5_000_000")
        self.assertRegex(result.stdout, r"\Ax+\n\[\.\.\. \d+ bytes cut \.\.\.\]\nx+ end\n\Z")
        self.assertRegex(result.value, r"\A'y+\n\[\.\.\. \d+ characters cut \.\.\.\]\ny+'\Z")
        self.assertLess(len(result.stdout + result.value), 10 * MIB)

    def test_rich_values(self):
        result = self.box.python(f"{RICH}display(Rich()); Rich")
        self.assertEqual((result.images, result.html), ([b"picture"], "<b>rich</b>"))
        self.assertEqual(result.displays[0]["application/json"], {"a": 1})
        self.assertEqual(result.displays[1], {"text/plain": "<class '__main__.Rich'>"})

    @needs("python3:matplotlib", "python3:PIL")
    def test_each_figure_is_shown_once(self):
        self.assertEqual(self.value("import sys; 'matplotlib' in sys.modules"), "False")
        for code, count in [
            ("import matplotlib.pyplot as plt\nplt.plot([1]); plt.show(); plt.plot([2])", 2),
            ("1", 0),
            ("figure, _ = plt.subplots(); figure", 1),
            ("plt.switch_backend('Agg'); plt.plot([1]); plt.show()", 1),
            ("plt.plot([1]); plt.close()", 0),
            ("from PIL import Image; Image.new('RGB', (2, 2))", 1),
        ]:
            with self.subTest(code):
                result = self.box.python(code)
                self.assertIsNone(result.error)
                self.assertEqual([image[:4] for image in result.images], [b"\x89PNG"] * count)

    def test_an_interrupt_a_cancel_and_a_timeout_keep_the_state(self):
        self.value("import subprocess; kept = 1; older = subprocess.Popen(['sleep', '900'])")
        for code in ENDLESS:
            with self.subTest(code):
                job = self.start_until(self.call(f"{code}\nkept = 2"), "ready")
                job.signal(2)
                self.assertIn('"name": "KeyboardInterrupt"', job.wait().stdout)
                job = self.start_until(self.call(f"{code}\nkept = 3"), "ready")
                job.cancel()
                job.wait(check=False)
                self.assertEqual(self.value("kept, older.poll()"), "(1, None)")
        result = self.box.python("while True: pass", timeout=0.2, check=False)
        self.assertEqual((result.reason, self.value("kept")), ("timeout", "1"))

    def test_calls_wait_their_turn(self):
        first = self.start_until(self.call("print('ready'); x = input()"), "ready")
        second = self.box.start(self.call("x"))
        first.write("late\n")
        self.assertEqual(events(second.wait()), [{"value": {"text/plain": "'late'"}}])

    def test_a_dead_interpreter_is_reported_and_replaced(self):
        result = self.box.python("import os; x = 1; print('last'); os.kill(os.getpid(), 9)")
        self.assertEqual((result.stdout, result.error.name), ("last\n", "InterpreterDied"))
        self.assertEqual(self.box.python("x").error.name, "NameError")
        error = self.box.python("1", interpreter="/tmp/none").error
        self.assertEqual(error.message, "Cannot start /tmp/none: No such file or directory")

    def test_it_finds_what_appears_in_its_folder_and_its_environment(self):
        self.box.shell("python3 -m venv --without-pip /tmp/venv; echo 'raise OSError' > token.py")
        venv = {"venv": "/tmp/venv"}
        self.assertEqual(self.box.python("import mine", **venv).error.name, "ModuleNotFoundError")
        self.box.files.write("mine.py", "A = 1")
        self.box.files.write("/tmp/project/editable.py", "B = 2")
        self.box.shell("cd /tmp/venv/lib/*/site-packages && echo /tmp/project > editable.pth")
        self.assertEqual(self.value("import mine, editable; mine.A + editable.B", **venv), "3")
        found = self.box.python("!command -v python; echo $VIRTUAL_ENV", **venv).stdout
        self.assertEqual(found, "/tmp/venv/bin/python\n/tmp/venv\n")
