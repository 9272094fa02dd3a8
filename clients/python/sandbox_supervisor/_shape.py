"""A result has the shape that the protocol's schema gives it."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from jsonschema_rs import ValidationError, Validator, validator_for
from jsonschema_rs import ValidationErrorKind as Kind

from ._shared import TYPES
from ._wire import is_artifact_path
from .errors import EvidenceError


@cache
def _validator(name: str) -> Validator:
    return validator_for({"$defs": TYPES, "$ref": f"#/$defs/{name}"}, mask="it")


def _explained(errors: Iterable[ValidationError]) -> EvidenceError:
    """An unknown field comes first, because it says most about one that was renamed."""
    error = max(errors, key=lambda one: isinstance(one.kind, Kind.AdditionalProperties))
    steps, detail = error.instance_path, error.message
    if isinstance(error.kind, Kind.AnyOf):  # a type or null, in that order
        return _explained(error.kind.context[0])
    if isinstance(error.kind, Kind.Required):
        steps, detail = [*steps, error.kind.property], "is missing"
    elif isinstance(error.kind, Kind.AdditionalProperties):
        steps, detail = [*steps, min(error.kind.unexpected)[:128]], "is not a field here"
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return EvidenceError("shape", field.removeprefix(".") or "result", detail)


def check_type(result: Any, name: str) -> None:
    # Another version has other fields, and its number says more than the first of them would.
    if isinstance(result, dict) and result.get("schemaVersion", 1) != 1:
        raise EvidenceError("shape", "schemaVersion", "must be 1")
    try:
        _validator(name).validate(result)
    except ValidationError:
        raise _explained(_validator(name).iter_errors(result)) from None
    except ValueError:
        raise EvidenceError("shape", "result", "holds a value that JSON does not have") from None


def check_shape(result: Any) -> None:
    check_type(result, "OperationResult")
    for index, artifact in enumerate(result["artifacts"]):
        if not is_artifact_path(artifact["path"]):
            raise EvidenceError("shape", f"artifacts[{index}].path", "must be relative and normal")
