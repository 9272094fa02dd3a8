"""Images that are made in memory, and the routes for images and snapshots."""

import hashlib
import io
import json
import struct
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .api import Api, Response
from .dispatch import ORG, Json, dispatch, fresh
from .supervisor import Supervisor

MODIFIED = 1_600_000_000
Entry = tuple[tarfile.TarInfo, bytes]


def entry(name: str, kind: bytes, content: bytes = b"", **fields: Any) -> Entry:
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime, info.mode = kind, len(content), MODIFIED, 0o755
    for key, value in fields.items():
        setattr(info, key, value)
    return info, content


def file(name: str, content: bytes = b"", **fields: Any) -> Entry:
    return entry(name, tarfile.REGTYPE, content, **fields)


def folder(name: str, **fields: Any) -> Entry:
    return entry(name, tarfile.DIRTYPE, **fields)


def symlink(name: str, target: str) -> Entry:
    return entry(name, tarfile.SYMTYPE, linkname=target)


def hard_link(name: str, target: str) -> Entry:
    return entry(name, tarfile.LNKTYPE, linkname=target)


def layer(*entries: Entry) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for info, content in entries:
            tar.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def digest(tar: bytes) -> str:
    return f"sha256:{hashlib.sha256(tar).hexdigest()}"


def org_path(org: str = ORG) -> str:
    return f"/v1/sandbox/orgs/{org}"


def import_body(tars: Sequence[bytes], **description: Any) -> bytes:
    described = {"layers": list(map(digest, tars)), **description}
    sent = tars[description.get("skip", 0) :]
    frames = (struct.pack(">I", len(tar)) + tar + bytes(4) for tar in sent)
    return json.dumps(described).encode() + b"\n" + b"".join(frames)


def send_image(api: Api, name: str, body: bytes, org: str = ORG, shared: bool = False) -> Response:
    return api.request("PUT", f"{org_path(org)}/images/{name}{'?shared=true' * shared}", body)


def put_image(
    api: Api, *tars: bytes, org: str = ORG, shared: bool = False, **description: Any
) -> str:
    """Imports the layers under a fresh name, and returns that."""
    name = fresh("image")
    send_image(api, name, import_body(tars, **description), org, shared).expect(200)
    return name


def listed(api: Api, kind: str, org: str = ORG) -> list[Json]:
    """The org's `images` or `snapshots`."""
    return list(api.get(f"{org_path(org)}/{kind}").expect(200).json[kind])


def in_root(*argv: str, **fields: Any) -> Json:
    """A one-shot operation that may start any program, for `image`, `snapshot` or `mounts`."""
    return dispatch(
        "exec_argv", argv=list(argv), **{"profile": "agent", "allowAll": True, **fields}
    )


def layers_on_disk(supervisor: Supervisor) -> list[str]:
    """The names of the layers and the drafts, without the empty layer that is always there."""
    root = supervisor.footprint.visible_root
    store = next(filter(Path.exists, [root / "runs/.store", root / "store"]))
    return sorted({path.name for path in (store / "layers").iterdir()} - {"0"})
