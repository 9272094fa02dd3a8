"""Runs Python code as a script, the way the MCP server does."""

from .errors import RequestRefused

# A copy of src/mcp/as_script.py.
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
# Leaves room for the path that `python3` resolves to.
_ARGV_MAX_BYTES = (1 << 20) - 4096
_TERMINATOR_AND_POINTER_BYTES = 9


def python_argv(code: str) -> list[str]:
    pieces = (code[at : at + _PIECE_CHARACTERS] for at in range(0, len(code), _PIECE_CHARACTERS))
    argv = ["python3", "-c", AS_SCRIPT, *pieces]
    if sum(len(word.encode()) + _TERMINATOR_AND_POINTER_BYTES for word in argv) > _ARGV_MAX_BYTES:
        rule = "is too long for the 1 MiB of argv; upload it as a file, and run that from `inputs`"
        raise RequestRefused("invalid_request", f"code: {rule}", "code")
    return argv
