"""The independent check of a result. It applies the same rules, in the same order, as Rust's."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from cryptography.exceptions import InvalidSignature

from ._keys import read_keys
from ._limits import check_limits
from ._shape import check_shape
from ._wire import Json, canonical, decode, digest, json_digest
from .errors import EvidenceError, SetupError

_PRODUCTION, _DEVELOPMENT = "linux-bwrap-supervisor", "linux-bwrap-development"
_DETAILS = ("message", "payload", "artifacts", "egress")
_CHOSEN = ("stdout", "stderr", *_DETAILS)
_NOTHING = digest(b"")
_HASHES = (
    "supervisorBuildId",
    "bwrapHash",
    "sandboxInitHash",
    "capabilityShellHash",
    "operationManifestHash",
    "sandboxProfileHash",
    "seccompProfileHash",
)
_REASONS = {
    "denied": "unknown_op unknown_profile executable_not_allowed executable_not_found "
    "network_not_permitted proxy_only_unavailable artifact_not_found",
    "cancelled": "cancelled",
    "timeout": "timeout cpu_time_exceeded",
    "error": "cleanup_failed sandbox_setup_failed handler_failed store_full supervisor_stopped "
    "memory_limit_exceeded output_cap_exceeded pids_limit_exceeded workspace_quota_exceeded "
    "step_failed",
}
_STATUS_OF = {reason: status for status, reasons in _REASONS.items() for reason in reasons.split()}


def _require(holds: object, rule: str, field: str, detail: str) -> None:
    if not holds:
        raise EvidenceError(rule, field, detail)


class Verifier:
    """Checks results against `keys` in PEM or at a Path, and optionally a manifest and pins.

    `development` waives the rules on the backend and on unenforced limits, and no other.
    """

    def __init__(
        self,
        keys: str | bytes | PathLike[str],
        *,
        development: bool = False,
        manifest: Mapping[str, Any] | None = None,
        pins: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._keys, self._development = read_keys(keys), development
        self._manifest, self._pins = manifest, pins or {}
        self._manifest_hash = json_digest(manifest)
        if unknown := self._pins.keys() - _HASHES:
            raise SetupError(f"{min(unknown)} cannot be pinned; {', '.join(_HASHES)} can")
        version = 1 if manifest is None else manifest.get("schemaVersion", 1)
        if version != 1 or version is True:
            raise SetupError(f"the manifest has schemaVersion {version!r}; this client reads 1")
        if manifest is not None and not isinstance(manifest.get("profiles"), Mapping):
            raise SetupError("not a manifest: it has no `profiles`")

    def verify(
        self, result: Any, dispatch: Json | None = None, received: Mapping[str, str] | None = None
    ) -> None:
        """Raises EvidenceError unless `result`, of any status, is to be believed.

        `received` holds, under `stdout` and `stderr`, the hash of all that arrived as a stream.
        """
        self._check_claims(result, dispatch)
        matches = json_digest({field: result[field] for field in _DETAILS}) == result["detailsHash"]
        _require(matches, "content", "detailsHash", f"is not the hash of {', '.join(_DETAILS)}")
        for stream in ("stdout", "stderr"):
            _check_output(result, stream, dispatch, received[stream] if received else None)

    def verify_signed_part(self, part: Any, dispatch: Json | None = None) -> None:
        """Checks what a ledger keeps of a result, by every rule but those on content."""
        _require(isinstance(part, dict), "shape", "result", "must be an object")
        for field in _CHOSEN:
            _require(field not in part, "shape", field, "is not a field of the signed part")
        self._check_claims(
            part | dict.fromkeys(_CHOSEN) | {"artifacts": [], "egress": []}, dispatch
        )

    def _check_claims(self, result: Any, dispatch: Json | None) -> None:
        check_shape(result)
        self._check_signature(result)
        _check_status(result)
        self._check_backend(result)
        if dispatch is not None:
            _check_dispatch(result, dispatch)
        self._check_pins(result)
        if result["status"] == "ok":
            _check_network(result)
            check_limits(result, self._manifest, dispatch)
            _check_confinement(result)

    def _check_signature(self, result: Json) -> None:
        algorithm, key_id = result["signature"]["algorithm"], result["signature"]["keyId"]
        _require(algorithm == "ed25519", "signature", "signature.algorithm", "must be ed25519")
        _require(key_id in self._keys, "key", "signature.keyId", f"{key_id} is not a trusted key")
        signed = {key: result[key] for key in result.keys() - {*_CHOSEN, "signature"}}
        value = decode(result["signature"]["value"], "base64") or b""
        try:
            self._keys[key_id].verify(value, canonical(signed))
        except (InvalidSignature, RecursionError):
            detail = "is not this key's signature of this result"
            raise EvidenceError("signature", "signature.value", detail) from None

    def _check_backend(self, result: Json) -> None:
        backend, field = result["sandboxBackend"], "sandboxBackend"
        if backend == _DEVELOPMENT:
            detail = "is development mode, which only the development option accepts"
            _require(self._development, "backend", field, detail)
        else:
            _require(backend == _PRODUCTION, "backend", field, f"must be {_PRODUCTION}")
            _require(not result["unenforced"], "backend", "unenforced", "must be empty")

    def _check_pins(self, result: Json) -> None:
        for field in filter(self._pins.__contains__, _HASHES):
            found = result[field]
            pinned = found is None or found in self._pins[field]
            _require(pinned, "pin", field, f"{found} is not pinned")
        found, trusted = result["operationManifestHash"], self._manifest_hash
        same = self._manifest is None or found == trusted
        detail = f"is {found}, and the trusted manifest's is {trusted}"
        _require(same, "manifest", "operationManifestHash", detail)


def _check_status(result: Json) -> None:
    status, reason = result["status"], result["reason"]
    fits = (status == "ok") == (reason is None) and _STATUS_OF.get(reason, status) == status
    event = "sandbox.exec.denied" if status == "denied" else "sandbox.exec.finished"
    detail = f"does not go with the status {status}"
    _require(fits, "status", "reason", detail)
    _require(result["eventType"] == event, "status", "eventType", detail)


def _check_dispatch(result: Json, sent: Json) -> None:
    default = {"exec_argv": "default", "browser_action": "browser"}.get(sent["op"])
    named = sent["args"].get("profile") if default else None
    expected = {
        **{field: sent[field] for field in ("id", "orgId", "runId", "correlationId", "op")},
        "profile": (default or "default") if named is None else named,
        "requestedNetwork": sent["network"],
        "dispatchHash": json_digest(sent),
    }
    for field, value in expected.items():
        _require(result[field] == value, "dispatch", field, "is not this dispatch's")


def _check_network(result: Json) -> None:
    requested = result["requestedNetwork"]
    same = result["effectiveNetwork"] == requested
    _require(same, "network", "effectiveNetwork", f"must be the requested one, {requested}")
    fits = (result["proxy"] is not None) == (requested == "proxy-only")
    _require(fits, "network", "proxy", "must be there for proxy-only, and only then")


def _check_confinement(result: Json) -> None:
    landlock = result["landlock"] or {}
    claim = [landlock.get(key) for key in ("available", "enabled", "rulesetApplied", "reason")]
    applied = claim == [True, True, True, None] and landlock["abi"]
    unsupported = claim == [False, False, False, "kernel_unsupported"] and landlock["abi"] is None
    detail = "must be applied, or unsupported by the kernel"
    _require(applied or unsupported, "landlock", "landlock", detail)
    for field in (*_HASHES, "observed"):
        _require(result[field] is not None, "sandbox", field, "must not be null")
    observed = result["observed"]
    _require(observed["noNewPrivs"], "sandbox", "observed.noNewPrivs", "must be true")
    _require(not observed["capabilities"], "sandbox", "observed.capabilities", "must be empty")
    _require(observed["seccompMode"] == 2, "sandbox", "observed.seccompMode", "must be 2, a filter")
    for flag in ("processTreeReaped", "cgroupRemoved", "workspaceTornDown", "quotaReleased"):
        _require(result["cleanup"][flag], "cleanup", f"cleanup.{flag}", "must be true")


def _check_output(result: Json, stream: str, sent: Json | None, received: str | None) -> None:
    def require(holds: object, detail: str) -> None:
        _require(holds, "content", stream, detail)

    signed = result[f"{stream}Hash"]
    stored = {artifact["path"]: artifact["hash"] for artifact in result["artifacts"]}
    redirected_to = sent["args"].get(f"{stream}To") if sent else None
    require(
        received in (None, _NOTHING, signed), "what was streamed does not match its signed hash"
    )
    if result[stream] is not None:
        data = decode(result[stream], result[f"{stream}Encoding"])
        require(data is not None and digest(data) == signed, "does not match its signed hash")
    # The field itself is not signed, so null needs a signed reason, or anyone could drop output.
    elif redirected_to is not None:
        require(stored.get(redirected_to, signed) == signed, "its artifact has another hash")
    elif result["extensions"].get("streamed") is True:
        detail = "was streamed, but not in this answer"
        require(received in (None, signed), detail)
    else:
        explained = signed == _NOTHING or (sent is None and signed in stored.values())
        require(explained, "is null, although it was neither streamed nor sent to an artifact")
