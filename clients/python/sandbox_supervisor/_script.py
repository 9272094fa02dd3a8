"""Puts Python code or a shell script into argv."""

from ._shared import AS_SCRIPT

# At four bytes a character, a piece stays under the 128 KiB of one argument.
_PIECE_CHARACTERS = 30_000


def pieces(code: str) -> list[str]:
    starts = range(0, len(code) or 1, _PIECE_CHARACTERS)
    return [code[at : at + _PIECE_CHARACTERS] for at in starts]


def python_argv(code: str) -> list[str]:
    return ["python3", "-c", AS_SCRIPT, *pieces(code)]


def shell_argv(script: str, may_lack_bash: bool) -> list[str]:
    if len(words := pieces(script)) > 1:
        script, words = 'eval "set --; $(printf %s "$@")"', ["bash", *words]
    else:
        words = []
    if may_lack_bash:
        choice = 'exec "$(command -v bash || echo sh)" "$@"'
        return ["sh", "-c", choice, "sh", "-c", script, *words]
    return ["bash", "-c", script, *words]


def python_argv_for_input(name: str) -> list[str]:
    """For code that is too long for argv, and comes as the input `name`."""
    code = f"__import__('pathlib').Path('/workspace/input/{name}').read_bytes().decode()"
    return ["python3", "-c", f"__import__('sys').argv.append({code})\n{AS_SCRIPT}"]
