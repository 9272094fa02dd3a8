"""Builders of dispatches. Ids are fresh unless given, so scenarios can share a daemon."""

import uuid
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]
ORG = "org_test"
_TOP_LEVEL = ("timeoutMs", "stdioMaxBytes", "network", "correlationId")


def fresh(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:12]}"


def dispatch(
    op: str,
    *,
    allow: Sequence[str] = (),
    org: str = ORG,
    run: str | None = None,
    id: str | None = None,
    **fields: Any,
) -> Json:
    """Other keywords are wire names: the dispatch's own (`network`...) or those of `args`.

    The deadline is four minutes, for a busy emulated CPU; `timeoutMs=None` leaves it out.
    """
    fields.setdefault("timeoutMs", 240_000)
    top_level = {key: value for key in _TOP_LEVEL if (value := fields.pop(key, None)) is not None}
    return {
        "id": id or fresh("op"),
        "orgId": org,
        "runId": run or fresh("run"),
        "correlationId": "c_test",
        "op": op,
        "args": fields,
        "network": "off",
        "allowedExecutables": list(allow),
        **top_level,
    }


def exec_argv(argv: Sequence[str], *, allow: Sequence[str] = (), **fields: Any) -> Json:
    """Allows `argv[0]` and `allow`. In both, a bare name means the one in /usr/bin."""
    program, *others = (n if "/" in n else f"/usr/bin/{n}" for n in (argv[0], *allow))
    listed = list(dict.fromkeys([program, *others]))
    return dispatch("exec_argv", allow=listed, argv=[program, *argv[1:]], **fields)


def bash(script: str, **fields: Any) -> Json:
    return exec_argv(["bash", "-c", script], **fields)


def python(code: str, **fields: Any) -> Json:
    return exec_argv(["python3", "-c", code], **fields)


def artifact_read(path: str, **fields: Any) -> Json:
    return dispatch("artifact_read", path=path, **fields)


def artifact_write(path: str, content: str, **fields: Any) -> Json:
    return dispatch("artifact_write", path=path, content=content, **fields)
