"""A session's Python. It needs only the standard library, of Python 3.8 or later.

Each line on stdin is the pid of a call, whose code is its descriptor 3. Reports go to descriptor 4
of the parent, in the records that host.zig describes. The host reads stdout and stderr itself.
"""

# ruff: noqa: E402
from __future__ import annotations

import sys

# A token.py in the user's folder must not stand in for the modules below.
sys.path[:] = [entry for entry in sys.path if entry]

import ast
import binascii
import builtins
import contextlib
import importlib.machinery
import io
import json
import linecache
import os
import signal
import site
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

STOP_SIGNAL = 63
TEXT_MAX = 1 << 20
# Of a call's displays and value. With the host's bound on text, no command's bound cuts an event.
RICH_MAX = 24 << 20
CO_COROUTINE = 0x80
REPRESENTATIONS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/json": "_repr_json_",
}


class Channel:
    """The line to the host, and the interrupts that come from it."""

    def __init__(self) -> None:
        self.orders = os.fdopen(os.dup(0), "rb")
        self.reports = open(f"/proc/{os.getppid()}/fd/4", "wb")  # noqa: SIM115
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.in_call = self.armed = self.interrupted = False
        self.room = 0

    def report(self, record: str) -> None:
        self.reports.write(b"\0" + record.encode() + b"\0")
        self.reports.flush()

    def interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if self.armed:
            raise KeyboardInterrupt
        self.interrupted = True

    def begin(self) -> None:
        signal.signal(STOP_SIGNAL, self.interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [STOP_SIGNAL])
        self.in_call, self.interrupted, self.room = True, False, RICH_MAX
        self.report("B")

    def arm(self) -> None:
        self.armed = True
        if self.interrupted:
            self.interrupted = False
            raise KeyboardInterrupt

    def end(self) -> None:
        with self.lock:
            self.in_call = False
            self.report("S0")

    def send(self, kind: str, body: dict[str, Any]) -> None:
        if os.getpid() != self.pid:
            print(body.get("text/plain", ""))
            return
        line = json.dumps({kind: body})
        if kind != "error" and len(line) > self.room:
            note = f"[Left out: a call shows at most {RICH_MAX >> 20} MiB.]"
            if kind == "display" and self.room < 0:
                return
            text = body["text/plain"] if kind == "value" else ""
            line, self.room = json.dumps({kind: {"text/plain": text or note}}), 0
        flush()
        # An interrupt waits, or it would leave half a record.
        postponed = self.armed and threading.current_thread() is threading.main_thread()
        if postponed:
            self.armed = False
        with self.lock:
            if self.in_call:
                self.room -= len(line)
                self.report(f"E{line}\n")
                # What is printed next must not overtake it.
                self.orders.readline()
        if postponed:
            self.arm()


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def bounded(text: str) -> str:
    if len(text) > TEXT_MAX:
        half = TEXT_MAX // 2
        text = f"{text[:half]}\n[... {len(text) - TEXT_MAX} characters cut ...]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def ask(value: object, method: str, **options: object) -> Any:
    """A representation, or None. It is looked up on the type, as a mock has every attribute."""
    if not hasattr(type(value), method):
        return None
    try:
        data = getattr(value, method)(**options)
    except Exception:
        return None
    return data[0] if isinstance(data, tuple) and data else data


def represent(value: object) -> dict[str, Any]:
    offered = ask(value, "_repr_mimebundle_", include=None, exclude=None)
    found = dict(offered) if isinstance(offered, dict) else {}
    for mime, method in REPRESENTATIONS.items():
        if mime not in found and not (mime == "image/jpeg" and found.get("image/png")):
            found[mime] = ask(value, method)
    if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
        found["image/png"] = render(value)
    text = found.pop("text/plain", None)
    bundle: dict[str, Any] = {"text/plain": bounded(text if isinstance(text, str) else repr(value))}
    for mime, data in found.items():
        with contextlib.suppress(TypeError, ValueError):
            if isinstance(data, bytes):
                is_text = mime.startswith("text/") or mime.endswith("xml")
                data = (data if is_text else binascii.b2a_base64(data, newline=False)).decode()
            if isinstance(data, str) or (data is not None and mime.endswith("json")):
                json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
                bundle[mime] = data
    return bundle


def display(*values: object, raw: bool = False, **_options: object) -> None:
    """Shows each value to the caller: as text, and as an image or HTML if it has one."""
    for value in values:
        given = raw and isinstance(value, dict)
        channel.send("display", represent(Bundle(value) if given else value))


class Bundle:
    def __init__(self, data: object) -> None:
        self.data = data

    def _repr_mimebundle_(self, **_options: object) -> object:
        return self.data


def render(figure: Any) -> bytes:
    shown_figures.append(figure)
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return image.getvalue()


def show_figures(*_arguments: object, **_options: object) -> None:
    """Shows each open figure that this call has not shown yet, and closes them all."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return
    try:
        for figure in map(pyplot.figure, pyplot.get_fignums()):
            if figure not in shown_figures and len(figure.get_children()) > 1:
                display(figure)
    finally:
        pyplot.close("all")


def adapt_pyplot(pyplot: Any) -> None:
    pyplot.show = show_figures
    pyplot.Figure.show = lambda figure, warn=True: display(figure)


def adapt_ipython(module: Any) -> None:
    module.display = display


def adapt_multiprocessing(context: Any) -> None:
    # Only a forked child has the functions of a __main__ that is no file.
    context._default_context._default_context = context._concrete_contexts["fork"]


class Adapters:
    """Adapts a module as it is imported, so that it costs nothing until then."""

    known: dict[str, Callable[[Any], None]] = {
        "matplotlib.pyplot": adapt_pyplot,
        "IPython.display": adapt_ipython,
        "multiprocessing.context": adapt_multiprocessing,
    }

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        if name not in self.known:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            with contextlib.suppress(AttributeError):
                self.known[name](module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def find_packages() -> None:
    """Takes up what was installed since the start, editable packages included."""
    importlib.invalidate_caches()
    for folder, name in path_files():
        if folder not in sys.path:
            sys.path.append(folder)
        if name and (folder, name) not in known_path_files:
            known_path_files.add((folder, name))
            site.addpackage(folder, name, None)


def path_files() -> list[tuple[str, str]]:
    """Each folder for packages that exists, by itself and with each of its .pth files."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    found = []
    for folder in user + site.getsitepackages():
        with contextlib.suppress(OSError):
            names = sorted(name for name in os.listdir(folder) if name.endswith(".pth"))
            found += [(folder, name) for name in ["", *names]]
    return found


def run_command(command: str) -> None:
    import shutil
    import subprocess

    flush()
    subprocess.call(command, shell=True, executable=shutil.which("bash"))
    find_packages()


def translate(line: str) -> str | None:
    """A notebook's `!command`, `%pip`, `%cd` or `%matplotlib` as Python."""
    text = line.strip()
    indent = line[: len(line) - len(line.lstrip())]
    word, _, rest = text.partition(" ")
    if word == "%pip":
        text = f"!'{sys.executable}' -m pip {rest}"
    if text.startswith("!"):
        return f"{indent}__run_command__({text[1:]!r})"
    if word == "%cd":
        return f"{indent}__import__('os').chdir({os.path.expanduser(rest.strip() or '~')!r})"
    return f"{indent}pass" if word == "%matplotlib" else None


def parse(source: str, name: str) -> tuple[ast.Module, list[str]]:
    """Only a line that Python refuses is translated, so no string is ever changed."""
    lines = source.split("\n")
    flags = ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    while True:
        try:
            return compile("\n".join(lines), name, "exec", flags, dont_inherit=True), lines
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            if translate(lines[index]) is None:
                raise
            for following in range(index + 1, len(lines)):
                if not lines[index].endswith("\\"):
                    break
                lines[index], lines[following] = lines[index][:-1] + lines[following], ""
            lines[index] = translate(lines[index]) or ""


def evaluate(code: CodeType) -> object:
    global loop
    result = eval(code, vars(main))
    if not code.co_flags & CO_COROUTINE:
        return result
    import asyncio

    if loop is None or loop.is_closed():
        loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(result)
    try:
        return loop.run_until_complete(task)
    finally:
        # After an interrupt, it must not go on in the next call that awaits.
        task.cancel()
        ending = asyncio.gather(task, return_exceptions=True)
        loop.run_until_complete(asyncio.wait([ending], timeout=1))


def execute(source: str, name: str) -> object:
    """Runs a cell, and gives the value of its last expression."""
    linecache.cache[name] = (len(source), None, [f"{line}\n" for line in source.split("\n")], name)
    module, lines = parse(source, name)
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    last = module.body[-1] if module.body else None
    expression = None
    if isinstance(last, ast.Expr):
        after = lines[(last.end_lineno or 1) - 1].encode()[last.end_col_offset :]
        if not after.lstrip().startswith(b";"):
            module.body.pop()
            expression = compile(ast.Expression(last.value), name, "eval", flags, dont_inherit=True)
    evaluate(compile(module, name, "exec", flags, dont_inherit=True))
    return evaluate(expression) if expression else None


def report_error(error: BaseException) -> None:
    described = traceback.TracebackException.from_exception(error)
    names = [frame.filename for frame in described.stack]
    start = next((index for index, name in enumerate(names) if name.startswith("<cell ")), None)
    if start is None and (isinstance(error, KeyboardInterrupt) or loop is not None):
        start = len(names)
    del described.stack[: start or 0]
    described.stack[:] = [frame for frame in described.stack if frame.filename != "<kernel>"]
    try:
        message = str(error)
    except Exception:
        message = "<str() failed>"
    text = "".join(described.format())
    name = type(error).__name__
    channel.send("error", {"name": name, "message": bounded(message), "traceback": bounded(text)})


def attempt(step: Callable[[], None]) -> None:
    """Runs a step that can be interrupted, and reports what it raises."""
    try:
        try:
            channel.arm()
            step()
        finally:
            channel.armed = False
            # A child of os.fork() has reached the cell's end.
            if os.getpid() != channel.pid:
                os._exit(getattr(sys.exc_info()[1], "code", None) or 0)
    except BaseException as error:
        report_error(error)


def use_stdin(path: str) -> None:
    file = os.open(path, os.O_RDONLY | os.O_NOCTTY)
    os.dup2(file, 0)
    if file:
        os.close(file)
    sys.stdin = open(0, encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115


def serve(pid: int, name: str) -> None:
    def run_cell() -> None:
        use_stdin(f"/proc/{pid}/fd/0")
        with open(f"/proc/{pid}/fd/3", encoding="utf-8", errors="replace") as file:
            source = file.read()
        find_packages()
        value = execute(source, name)
        if value is not None:
            vars(main)["_"] = value
            channel.send("value", represent(value))

    channel.begin()
    attempt(run_cell)
    attempt(show_figures)
    shown_figures.clear()
    flush()
    use_stdin(os.devnull)
    channel.end()


def use_own_environment() -> None:
    """So that `pip` and `python` in a command are this interpreter's."""
    folder, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    if sys.prefix != sys.base_prefix:
        os.environ["VIRTUAL_ENV"] = sys.prefix
    if sys.prefix != sys.base_prefix or folder not in path.split(os.pathsep):
        os.environ["PATH"] = folder + os.pathsep + path


os.close(3)
channel = Channel()
main = sys.modules["__main__"]
loop: Any = None
shown_figures: list[object] = []
known_path_files = set(path_files())

use_own_environment()
for standard in (sys.stdout, sys.stderr):
    if isinstance(standard, io.TextIOWrapper):
        standard.reconfigure(encoding="utf-8", errors="backslashreplace")
signal.signal(signal.SIGINT, channel.interrupt)
vars(builtins).update(display=display, __run_command__=run_command)
sys.meta_path.insert(0, Adapters())
sys.path.insert(0, "")
sys.argv[:] = [""]
for count, order in enumerate(channel.orders, 1):
    serve(int(order), f"<cell {count}>")
