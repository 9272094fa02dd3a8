"""Runs Python code as a script, the way the MCP server does."""

# A copy of src/frontends/mcp/as_script.py.
AS_SCRIPT = """\
# Runs its arguments, joined, as the script /tmp/main.py. `python3 -c` alone would leave it without
# `__file__`, source lines in a traceback, and the file that multiprocessing's workers import.
def _run() -> None:
    import sys

    source, path = "".join(sys.argv[1:]).removeprefix("\\ufeff"), "/tmp/main.py"
    with open(path, "w", encoding="utf-8") as file:
        file.write(source)
    sys.argv[:], names = [path], globals()
    names["__file__"] = path
    del names["_run"]
    try:
        exec(compile(source, path, "exec"), names)
    except Exception as error:
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


_run()
"""
# At four bytes a character, a piece stays under the 128 KiB of one argument.
_PIECE_CHARACTERS = 30_000


def python_argv(code: str) -> list[str]:
    pieces = (code[at : at + _PIECE_CHARACTERS] for at in range(0, len(code), _PIECE_CHARACTERS))
    return ["python3", "-c", AS_SCRIPT, *pieces]


def python_argv_for_input(name: str) -> list[str]:
    """For code that is too long for argv, and comes as the input `name`."""
    code = f"__import__('pathlib').Path('/workspace/input/{name}').read_bytes().decode()"
    return ["python3", "-c", f"__import__('sys').argv.append({code})\n{AS_SCRIPT}"]
