"""Every field of a result is there with its type, and no closed object has another."""

import re
from collections.abc import Callable
from typing import Any

from ._wire import ID, is_artifact_path
from .errors import EvidenceError

Check = Callable[[Any, str], None]
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


def _such_that(holds: Callable[[Any], object], what: str) -> Check:
    def check(value: Any, at: str) -> None:
        if not holds(value):
            raise EvidenceError("shape", at or "result", f"must be {what}")

    return check


def _text(holds: Callable[[str], object], what: str) -> Check:
    return _such_that(lambda value: isinstance(value, str) and holds(value), what)


def _integer(least: int, limit: int) -> Check:
    what = f"a whole number from {least} to {limit - 1}"
    return _such_that(lambda value: type(value) is int and least <= value < limit, what)


def _one_of(*names: str) -> Check:
    return _text(names.__contains__, " or ".join(names))


def _nullable(inner: Check) -> Check:
    return lambda value, at: None if value is None else inner(value, at)


def _list(inner: Check) -> Check:
    def check(value: Any, at: str) -> None:
        _LIST(value, at)
        for index, item in enumerate(value):
            inner(item, f"{at}[{index}]")

    return check


def _map(inner: Check) -> Check:
    def check(value: Any, at: str) -> None:
        _OBJECT(value, at)
        for key, member in value.items():
            inner(member, f"{at}.{key}")

    return check


def _object(closed: bool, /, **fields: Check) -> Check:
    def check(value: Any, at: str) -> None:
        _OBJECT(value, at)
        prefix = f"{at}." if at else ""
        # Another version has other fields, and its number says more than the first of them would.
        if "schemaVersion" in fields and "schemaVersion" in value:
            fields["schemaVersion"](value["schemaVersion"], "schemaVersion")
        if closed and (unknown := value.keys() - fields.keys()):
            raise EvidenceError("shape", prefix + min(unknown)[:128], "is not a field here")
        for name, inner in fields.items():
            if name not in value:
                raise EvidenceError("shape", prefix + name, "is missing")
            inner(value[name], prefix + name)

    return check


_CLOSED, _OPEN = True, False
_LIST = _such_that(lambda value: isinstance(value, list), "a list")
_OBJECT = _such_that(lambda value: isinstance(value, dict), "an object")
_FLAG = _such_that(lambda value: isinstance(value, bool), "true or false")
_STRING = _text(lambda _: True, "a string")
_NAME = _text(ID.fullmatch, "an id")
_HASH = _text(_DIGEST.fullmatch, "`sha256:` and 64 lowercase hex digits")
_U32, _U64, _I32 = _integer(0, 1 << 32), _integer(0, 1 << 64), _integer(-(1 << 31), 1 << 31)
_COUNT = _nullable(_U64)
_NETWORK = _one_of("off", "proxy-only")
_ENCODING = _one_of("utf8", "base64")

_DEVICE = _object(_OPEN, major=_U32, minor=_U32, rbps=_U64, wbps=_U64, riops=_U64, wiops=_U64)
_LIMITS = _object(
    _CLOSED,
    timeoutMs=_U64,
    stdioMaxBytes=_U64,
    pidsMax=_COUNT,
    memoryMaxBytes=_COUNT,
    cpuMax=_nullable(_STRING),
    ioMax=_nullable(_list(_DEVICE)),
    workspaceMaxBytes=_COUNT,
    workspaceOutputMaxBytes=_COUNT,
    workspaceLogsMaxBytes=_COUNT,
    stateMaxBytes=_COUNT,
    cpuTimeMs=_COUNT,
    stackBytes=_U64,
)
_LANDLOCK = _object(
    _CLOSED,
    available=_FLAG,
    enabled=_FLAG,
    abi=_nullable(_U32),
    rulesetApplied=_FLAG,
    reason=_nullable(_STRING),
)
_OBSERVED = _object(
    _OPEN,
    hostUid=_U32,
    noNewPrivs=_FLAG,
    capabilities=_list(_STRING),
    seccompMode=_U32,
    namespaces=_map(_U64),
)
_CLEANUP = _object(
    _CLOSED,
    processTreeReaped=_FLAG,
    cgroupKilled=_FLAG,
    cgroupRemoved=_FLAG,
    workspaceTornDown=_FLAG,
    quotaReleased=_FLAG,
)
_USAGE = _object(
    _OPEN,
    queuedMs=_U64,
    cpuUserUs=_U64,
    cpuSystemUs=_U64,
    memoryPeakBytes=_COUNT,
    maxRssBytes=_COUNT,
    pidsPeak=_COUNT,
    ioReadBytes=_COUNT,
    ioWriteBytes=_COUNT,
    workspaceBytes=_COUNT,
)
_PROXY = _object(_OPEN, configHash=_HASH, lease=_STRING, hostIp=_STRING, sandboxIp=_STRING)
_EGRESS = _object(
    _OPEN,
    host=_STRING,
    port=_integer(0, 1 << 16),
    allowed=_FLAG,
    reason=_nullable(_STRING),
    bytesUp=_U64,
    bytesDown=_U64,
)
_ARTIFACT = _object(
    _OPEN,
    path=_text(is_artifact_path, "a relative, normal path"),
    bytes=_U64,
    hash=_HASH,
    executable=_FLAG,
)
_RESULT = _object(
    _CLOSED,
    schemaVersion=_such_that(lambda value: type(value) is int and value == 1, "1"),
    id=_NAME,
    orgId=_NAME,
    runId=_NAME,
    correlationId=_NAME,
    op=_STRING,
    profile=_STRING,
    status=_one_of("ok", "denied", "cancelled", "timeout", "error"),
    reason=_nullable(_STRING),
    eventType=_STRING,
    sandboxBackend=_STRING,
    unenforced=_list(_STRING),
    supervisorVersion=_STRING,
    supervisorBuildId=_HASH,
    bwrapVersion=_nullable(_STRING),
    bwrapPath=_nullable(_STRING),
    bwrapHash=_nullable(_HASH),
    sandboxInitHash=_HASH,
    capabilityShellHash=_HASH,
    operationManifestHash=_HASH,
    sandboxProfileHash=_nullable(_HASH),
    seccompProfileHash=_nullable(_HASH),
    dispatchHash=_HASH,
    inputsHash=_nullable(_HASH),
    requestedNetwork=_NETWORK,
    effectiveNetwork=_nullable(_NETWORK),
    proxy=_nullable(_PROXY),
    limits=_nullable(_LIMITS),
    landlock=_nullable(_LANDLOCK),
    observed=_nullable(_OBSERVED),
    cleanup=_CLEANUP,
    exitCode=_nullable(_I32),
    signal=_nullable(_I32),
    startedAt=_nullable(_STRING),
    durationMs=_COUNT,
    usage=_nullable(_USAGE),
    limitsHit=_list(_STRING),
    truncated=_FLAG,
    extensions=_OBJECT,
    stdoutEncoding=_ENCODING,
    stdoutBytes=_U64,
    stdoutHash=_HASH,
    stderrEncoding=_ENCODING,
    stderrBytes=_U64,
    stderrHash=_HASH,
    detailsHash=_HASH,
    stdout=_nullable(_STRING),
    stderr=_nullable(_STRING),
    message=_nullable(_STRING),
    payload=_nullable(_OBJECT),
    egress=_list(_EGRESS),
    artifacts=_list(_ARTIFACT),
    signature=_object(_OPEN, algorithm=_STRING, keyId=_HASH, value=_STRING),
)


def check_shape(result: Any) -> None:
    _RESULT(result, "")
