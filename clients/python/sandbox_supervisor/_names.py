"""File names are bytes and paths are text. A byte that cannot stand in one is U+10FE00 plus it."""

import os
import re

_BASE = 0x10FE00
_ESCAPES = "\U0010fe01-\U0010fe1f\U0010fe7f-\U0010feff"
_ESCAPE = re.compile(f"[{_ESCAPES}]")
_UNFIT = re.compile(f"[\x00-\x1f\x7f-\x9f\udc80-\udcff{_ESCAPES}]")


def escape_name(name: bytes) -> str:
    def escapes(found: re.Match[str]) -> str:
        return "".join(chr(_BASE + byte) for byte in found[0].encode(errors="surrogateescape"))

    return _UNFIT.sub(escapes, name.decode(errors="surrogateescape"))


def unescape_name(text: str) -> bytes:
    return b"".join(
        bytes([ord(letter) - _BASE]) if _ESCAPE.match(letter) else letter.encode()
        for letter in text
    )


def wire_text(path: str | os.PathLike[str]) -> str:
    return escape_name(os.fsencode(path))


def local_text(text: str) -> str:
    return text if text.isascii() else os.fsdecode(unescape_name(text))
