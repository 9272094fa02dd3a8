"""Runs Python code as a script, the way the MCP server does."""

from ._shared import AS_SCRIPT

# At four bytes a character, a piece stays under the 128 KiB of one argument.
_PIECE_CHARACTERS = 30_000


def python_argv(code: str) -> list[str]:
    pieces = (code[at : at + _PIECE_CHARACTERS] for at in range(0, len(code), _PIECE_CHARACTERS))
    return ["python3", "-c", AS_SCRIPT, *pieces]


def python_argv_for_input(name: str) -> list[str]:
    """For code that is too long for argv, and comes as the input `name`."""
    code = f"__import__('pathlib').Path('/workspace/input/{name}').read_bytes().decode()"
    return ["python3", "-c", f"__import__('sys').argv.append({code})\n{AS_SCRIPT}"]
