"""Reads the events of a lasting Python. The sandbox's code can write any of them."""

import json
from contextlib import suppress
from typing import Any

from ._wire import Json, decode
from .live import PythonError, PythonResult
from .result import Result


def _text(value: Any) -> str | None:
    """Without the lone surrogates that JSON allows, which nothing could print."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def _events(output: bytes) -> list[Json]:
    events = []
    for line in output.split(b"\n"):
        with suppress(ValueError, RecursionError):  # a cut goes through the middle of a line
            events.append(json.loads(line))
    return [event for event in events if isinstance(event, dict)]


def python_result(result: Result) -> PythonResult:
    stdout, stderr, displays, value, error = [], [], [], None, None
    for event in _events(result.stdout_data):
        match event:
            case {"stdout": str(text)}:
                stdout.append(text)
            case {"stderr": str(text)}:
                stderr.append(text)
            case {"display": dict(shown)}:
                displays.append(shown)
            case {"value": dict(shown)}:
                displays.append(shown)
                value = _text(shown.get("text/plain"))
            case {"error": dict(raised)}:
                parts = (_text(raised.get(part)) or "" for part in ("name", "message", "traceback"))
                error = PythonError(*parts)
    pictures = (_text(shown.get("image/png")) or "" for shown in displays)
    pages = [page for shown in displays if (page := _text(shown.get("text/html")))]
    streams: Json = {
        "stdout_data": "".join(stdout).encode(errors="replace"),
        "stderr_data": "".join(stderr).encode(errors="replace") + result.stderr_data,
    }
    return PythonResult(
        **vars(result) | streams,
        value=value,
        error=error,
        images=[image for text in pictures if (image := decode("".join(text.split()), "base64"))],
        html="\n".join(pages) or None,
        displays=displays,
    )
