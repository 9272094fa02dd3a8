"""An `ok` ran under its profile's limits, as the dispatch narrowed them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._shared import LIMIT_DEFAULTS, TYPES
from ._wire import Json
from .errors import EvidenceError

_BYTE_STEP = 64 << 10
_WORKSPACE = ("workspaceMaxBytes", "workspaceOutputMaxBytes", "workspaceLogsMaxBytes")
_WAIVED_BY = {
    "cgroup": ("pidsMax", "memoryMaxBytes", "cpuMax", "ioMax"),
    "quota": (*_WORKSPACE, "stateMaxBytes"),
}


class _Bound(NamedTuple):
    most: int | None  # the lowest of the values known to bound it
    exact: bool  # all that decides it is known, so it must be `most` itself
    optional: bool = False  # it may be null when nothing known bounds it

    def objection(self, actual: int | None) -> str | None:
        if actual is None:
            return None if self.optional and self.most is None else "must not be null"
        if self.exact:
            expected = "null" if self.most is None else self.most
            return None if actual == self.most else f"is {actual}, not {expected}"
        fits = self.most is None or actual <= self.most
        return None if fits else f"is {actual}, above {self.most}"


def check_limits(result: Json, manifest: Mapping[str, Any] | None, sent: Json | None) -> None:
    profile: Json = {}
    if manifest is not None:
        named = manifest["profiles"].get(result["profile"].removesuffix("+probe"))
        if named is None:
            raise EvidenceError("manifest", "profile", "is not in the manifest")
        profile = LIMIT_DEFAULTS | named.get("limits", {})
    limits = result["limits"]
    if limits is None:
        raise EvidenceError("limits", "limits", "must not be null")
    bounds = _bounds(result, profile, sent)
    objections = {name: bound.objection(limits[name]) for name, bound in bounds.items()}
    objections["cpuMax"] = _cpu_objection(limits["cpuMax"], profile)
    objections["ioMax"] = _io_objection(limits["ioMax"], profile)
    # Only a development result gets this far with anything in `unenforced`.
    waived = [name for layer in result["unenforced"] for name in _WAIVED_BY.get(layer, ())]
    for name, objection in objections.items():
        if objection and not (name in waived and limits[name] is None):
            raise EvidenceError("limits", f"limits.{name}", objection)


def _bounds(result: Json, profile: Json, sent: Json | None) -> dict[str, _Bound]:
    def narrowed(name: str, asked: int | None, step: int = 1) -> _Bound:
        wanted = None if asked is None else min(asked - asked % step, 1 << 53)
        known = [value for value in (wanted, profile.get(name)) if value is not None]
        return _Bound(min(known, default=None), bool(profile and sent))

    def fixed(name: str) -> _Bound:
        return _Bound(profile.get(name), bool(profile))

    def requested(name: str) -> _Bound:
        default = TYPES["Dispatch"]["properties"][name]["default"]
        asked = None if sent is None else default if sent.get(name) is None else sent[name]
        return narrowed(name, asked)

    args = sent["args"] if sent and sent["op"] in ("exec_argv", "open_sandbox") else {}
    asked = args.get("limits") or {}
    streamed = result["extensions"].get("streamed") is True
    state = args.get("state") if sent else result["limits"]["stateMaxBytes"] is not None
    stdio = fixed("streamMaxBytes") if streamed else requested("stdioMaxBytes")
    return {
        "timeoutMs": requested("timeoutMs"),
        "stdioMaxBytes": stdio,
        "pidsMax": narrowed("pidsMax", asked.get("pidsMax")),
        "memoryMaxBytes": narrowed("memoryMaxBytes", asked.get("memoryMaxBytes"), _BYTE_STEP),
        "stackBytes": narrowed("stackBytes", asked.get("stackBytes"), _BYTE_STEP),
        "cpuTimeMs": narrowed("cpuTimeMs", asked.get("cpuTimeMs"))._replace(optional=True),
        **{name: fixed(name) for name in _WORKSPACE},
        "stateMaxBytes": fixed("stateMaxBytes") if state else _Bound(None, True, True),
    }


def _cpu_objection(actual: str | None, profile: Json) -> str | None:
    if actual is None or not re.fullmatch(r"[0-9]{1,19} [0-9]{1,19}", actual):
        return "must be a quota and a period, never unlimited"
    expected = profile.get("cpuMax", actual)
    same = list(map(int, actual.split())) == list(map(int, expected.split()))
    return None if same else "is not the profile's"


def _io_objection(devices: list[Json] | None, profile: Json) -> str | None:
    """Device numbers differ between hosts, so only the rates are compared."""
    if not devices:
        return "must name a device"
    expected = [profile.get("ioBytesPerSecond")] * 2 + [profile.get("ioOpsPerSecond")] * 2
    rates = ([device[rate] for rate in ("rbps", "wbps", "riops", "wiops")] for device in devices)
    same = not profile or all(found == expected for found in rates)
    return None if same else "does not have the profile's rates"
