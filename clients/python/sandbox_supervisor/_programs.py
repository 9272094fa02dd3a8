"""Turns a command, as a person writes it, into a dispatch with exact paths."""

import base64
import math
import posixpath
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from ._wire import Json
from .errors import ProgramNotFound
from .options import ExecOptions

_ARGS = {
    "inputs": "inputs",
    "outputs": "outputs",
    "cwd": "cwd",
    "profile": "profile",
    "limits": "limits",
    "stdin_from": "stdinFrom",
    "stdout_to": "stdoutTo",
    "stderr_to": "stderrTo",
    "on_output_cap": "onOutputCap",
    "egress": "egress",
    "state": "state",
}
_TOP = {
    "id": "id",
    "correlation_id": "correlationId",
    "network": "network",
    "stdio_max_bytes": "stdioMaxBytes",
}


def fresh_name(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(12)}"


def refuse_unknown(given: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := given.keys() - known:
        raise TypeError(f"there is no option {min(unknown)}; there are {', '.join(sorted(known))}")


def find_approved(profile: Json, name: str) -> str | None:
    """The approved executable that a path, or a bare name on the profile's PATH, stands for."""
    if "/" not in name:
        candidates = [f"{folder}/{name}" for folder in profile["path"]]
    else:  # habit writes /bin/sh for what a merged /usr approves as /usr/bin/sh
        candidates = [name, f"/usr{name}"] if name.startswith("/bin/") else [name]
    return next((path for path in candidates if path in profile["executables"]), None)


def _resolve(program: str, args: Json, profile: Json | None) -> str:
    """An unapproved path is sent all the same: refusing is the supervisor's job."""
    if profile and (approved := find_approved(profile, program)):
        return approved
    if profile and "/" not in program:
        name = args.get("profile", "default")
        raise ProgramNotFound(f"{program} is no program that the profile {name} approves")
    folder = args.get("cwd", "/workspace/output") if "/" in program else "/usr/bin"
    return posixpath.normpath(posixpath.join(folder, program))


def new_dispatch(org: str, run: str, op: str, args: Json, options: Mapping[str, Any]) -> Json:
    name = options.get("id") or fresh_name("op")
    dispatch: Json = {"id": name, "orgId": org, "runId": run, "correlationId": name, "op": op}
    dispatch |= {"args": args, "network": "off", "allowedExecutables": []}
    dispatch |= {wire: options[key] for key, wire in _TOP.items() if options.get(key) is not None}
    if options.get("timeout") is not None:
        dispatch["timeoutMs"] = math.ceil(options["timeout"] * 1000)
    return dispatch


def exec_dispatch(
    org: str, run: str, argv: Sequence[str], options: ExecOptions, profiles: Json
) -> Json:
    given: Json = {key: value for key, value in options.items() if value is not None}
    refuse_unknown(given, ExecOptions.__optional_keys__)
    if isinstance(argv, str) or not argv or isinstance(given.get("allow"), str):
        raise TypeError("argv and allow are lists, such as ['ls', '-l']: no shell splits a string")
    args = {wire: given[key] for key, wire in _ARGS.items() if key in given}
    if "cwd" in args:
        args["cwd"] = posixpath.normpath(posixpath.join("/workspace", args["cwd"]))
    if isinstance(stdin := given.get("stdin"), bytes):
        args |= {"stdin": base64.b64encode(stdin).decode(), "stdinEncoding": "base64"}
    elif stdin is not None:
        args["stdin"] = stdin
    profile = profiles.get(args.get("profile", "default").removesuffix("+probe"))
    allowed = [_resolve(program, args, profile) for program in (argv[0], *given.get("allow", ()))]
    args["argv"] = [allowed[0], *argv[1:]]
    if profile and given.get("allow_all"):
        allowed += profile["executables"]
    dispatch = new_dispatch(org, run, "exec_argv", args, given)
    return dispatch | {"allowedExecutables": sorted(set(allowed))}
