"""Hashes, encodings and names, and the canonical JSON of RFC 8785."""

import base64
import hashlib
import json
import math
import re
import secrets
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

Json = dict[str, Any]
Stream = Literal["stdout", "stderr"]

STREAMS: tuple[Stream, Stream] = "stdout", "stderr"
JSON_BODY = {"Content-Type": "application/json"}
NDJSON = "application/x-ndjson"
TOOL = "/.sandbox/tool"
ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_string = json.JSONEncoder(ensure_ascii=False).encode
_sorted = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode
_EXACT_MAX, _PLAIN_LEAVES = 1 << 53, {str, bool, type(None)}
# JSON may take six bytes for one, and both code and input must fit a request's 8 MiB.
INLINE_MAX_BYTES = 512 << 10


def fresh_name(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(12)}"


def partial_folder(id: str) -> str:
    return f".partial/{id}"


def overflow_path(id: str, stream: Stream) -> str:
    return f".overflow/{id}/{stream}"


def is_artifact_path(path: str) -> bool:
    names = path.split("/")
    return not _CONTROL.search(path) and not any(name in ("", ".", "..") for name in names)


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def json_digest(value: object) -> str:
    return digest(canonical(value))


def decode(text: str, encoding: str) -> bytes | None:
    """The bytes that `text` stands for, or None if it is not in that encoding."""
    try:
        if encoding == "utf8":
            return text.encode()
        data = base64.b64decode(text, validate=True)
    except ValueError:
        return None
    return data if encoding == "base64" and base64.b64encode(data).decode() == text else None


def inline_stdin(stdin: str | bytes | None) -> Json:
    if isinstance(stdin, bytes | bytearray):
        return {"stdin": base64.b64encode(stdin).decode(), "stdinEncoding": "base64"}
    return {} if stdin is None else {"stdin": stdin}


def as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def canonical(value: object) -> bytes:
    # A lone surrogate gives bytes that nothing has signed, and so a mismatch and not a crash.
    text = _sorted(value) if _is_plain(value) else _canonical(value)
    return text.encode(errors="surrogatepass")


def _is_plain(value: Any) -> bool:
    """With ASCII keys and small whole numbers, the standard library writes the same, and faster."""
    if type(value) is dict and "".join(value).isascii():
        value = value.values()
    elif type(value) is not list:
        return False
    for item in value:
        if type(item) is int:
            if not -_EXACT_MAX <= item <= _EXACT_MAX:
                return False
        elif type(item) not in _PLAIN_LEAVES and not _is_plain(item):
            return False
    return True


def _canonical(value: object) -> str:
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, Mapping):
        keys = sorted(value, key=lambda key: key.encode("utf-16-be", "surrogatepass"))
        return "{" + ",".join(f"{_string(key)}:{_canonical(value[key])}" for key in keys) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _number(float(value))
    return json.dumps(value)


def _number(number: float) -> str:
    """As ECMAScript writes it."""
    if number == 0:
        return "0"
    if 1e-6 <= abs(number) < 1e21:
        return format(Decimal(repr(number)), "f").removesuffix(".0")
    return re.sub(r"e([+-])0*", r"e\1", repr(number))


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise ValueError("a key is repeated")
    return members


def _finite(text: str) -> str:
    if not math.isfinite(float(text)):
        raise ValueError("a number is out of range")
    return text


_strict = json.JSONDecoder(
    object_pairs_hook=_unique,
    parse_constant=_finite,
    parse_int=lambda text: int(text if len(text) < 20 else _finite(text)),
    parse_float=lambda text: float(_finite(text)),
)


def parse(document: bytes) -> Any:
    """JSON with one meaning, or ValueError."""
    try:
        return _strict.decode(document.decode(errors="surrogatepass"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
