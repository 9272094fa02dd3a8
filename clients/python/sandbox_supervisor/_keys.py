"""Public keys in PEM, and those of a TCP service that are kept from first use."""

import base64
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from ._wire import digest
from .errors import SetupError

_BEGIN, _END = "-----BEGIN PUBLIC KEY-----", "-----END PUBLIC KEY-----"
# The DER that precedes an Ed25519 key's 32 bytes.
_PREFIX = bytes.fromhex("302a300506032b6570032100")

Keys = dict[str, Ed25519PublicKey]


def read_keys(pem: str | bytes | os.PathLike[str], source: str = "the trusted keys") -> Keys:
    """One or more keys, by id. Text around them, such as a comment, is ignored."""
    if isinstance(pem, os.PathLike):
        try:
            source, pem = os.fspath(pem), Path(pem).read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read {source}: {error}") from error
    text = pem if isinstance(pem, str) else pem.decode(errors="replace")
    if "PRIVATE KEY-----" in text:
        raise SetupError(f"{source}: this is a private key; give the public one, evidence.pub")
    keys = {}
    for number, block in enumerate(text.split(_BEGIN)[1:], 1):
        body, ended, _ = block.partition(_END)
        der = b""
        with suppress(ValueError):
            der = base64.b64decode("".join(body.split()), validate=True)
        if not ended or der[:-32] != _PREFIX:
            raise SetupError(f"{source}: key {number} is not a whole Ed25519 public key")
        keys[digest(der[-32:])] = Ed25519PublicKey.from_public_bytes(der[-32:])
    if not keys:
        raise SetupError(f"{source}: no `{_BEGIN}` block; give the content of evidence.pub")
    return keys


def default_pin_file(url: str) -> Path:
    """The same file as the Rust and TypeScript clients use."""
    named = Path(os.environ.get("XDG_STATE_HOME", ""))
    state = named if named.is_absolute() else Path.home() / ".local/state"
    return state / "sandbox-supervisor/keys" / (quote(url, safe="").replace("~", "%7E") + ".pem")


def read_pinned(file: Path) -> bytes | None:
    try:
        pem = file.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"cannot read the pinned keys: {error}") from error
    read_keys(pem, f"the pinned keys in {file}")
    return pem


def pin(file: Path, pem: bytes) -> bytes:
    """Returns what is pinned afterwards, which is another process's set if that came first."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent) as draft, suppress(FileExistsError):
            draft.write(pem)
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, file)
    except OSError as error:
        raise SetupError(f"cannot pin keys in {file}: {error}; give trusted_keys") from error
    return read_pinned(file) or pem
