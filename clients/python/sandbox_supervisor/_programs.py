"""Turns a command, as a person writes it, into a dispatch with exact paths."""

import base64
import math
import os
import posixpath
import secrets
from collections.abc import Mapping
from typing import Any

from ._wire import Json
from .errors import ProgramNotFound
from .options import Argv, ExecOptions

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
_LIMITS = {
    "memory_max_bytes": "memoryMaxBytes",
    "pids_max": "pidsMax",
    "cpu_time_ms": "cpuTimeMs",
    "stack_bytes": "stackBytes",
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
        name = args.get("profile", "default").removesuffix("+probe")
        advice = f"`sandbox-supervisor profiles {name}` lists them"
        raise ProgramNotFound(f"{program} is no program that the profile {name} approves; {advice}")
    folder = args.get("cwd", "/workspace/output") if "/" in program else "/usr/bin"
    return posixpath.normpath(posixpath.join(folder, program))


def _words(argv: Argv) -> list[str]:
    if isinstance(argv, str | bytes | os.PathLike):
        raise TypeError("argv and allow are lists, such as ['ls', '-l']: no shell splits a string")
    return [os.fsdecode(word) for word in argv]


def _wire_limits(limits: Mapping[str, int]) -> Json:
    others = {key: value for key, value in limits.items() if key not in _LIMITS.values()}
    refuse_unknown(others, frozenset(_LIMITS))
    if twice := next((key for key in others if _LIMITS[key] in limits), None):
        raise TypeError(f"{twice} and {_LIMITS[twice]} are the same limit; give one")
    return {_LIMITS.get(key, key): value for key, value in limits.items()}


def new_dispatch(org: str, run: str, op: str, args: Json, options: Mapping[str, Any]) -> Json:
    name = options.get("id") or fresh_name("op")
    dispatch: Json = {"id": name, "orgId": org, "runId": run, "correlationId": name, "op": op}
    dispatch |= {"args": args, "network": "off", "allowedExecutables": []}
    dispatch |= {wire: options[key] for key, wire in _TOP.items() if options.get(key) is not None}
    if options.get("timeout") is not None:
        dispatch["timeoutMs"] = math.ceil(options["timeout"] * 1000)
    return dispatch


def exec_dispatch(org: str, run: str, argv: Argv, options: ExecOptions, profiles: Json) -> Json:
    given: Json = {key: value for key, value in options.items() if value is not None}
    refuse_unknown(given, ExecOptions.__optional_keys__)
    words, allow = _words(argv), _words(given.get("allow", ()))
    if not words:
        raise TypeError("argv is empty: it must name a program")
    args = {wire: given[key] for key, wire in _ARGS.items() if key in given}
    if "limits" in args:
        args["limits"] = _wire_limits(args["limits"])
    if "cwd" in args:
        args["cwd"] = posixpath.normpath(posixpath.join("/workspace", args["cwd"]))
    if isinstance(stdin := given.get("stdin"), bytes):
        args |= {"stdin": base64.b64encode(stdin).decode(), "stdinEncoding": "base64"}
    elif stdin is not None:
        args["stdin"] = stdin
    profile = profiles.get(args.get("profile", "default").removesuffix("+probe"))
    allowed = [_resolve(program, args, profile) for program in (words[0], *allow)]
    args["argv"] = [allowed[0], *words[1:]]
    if profile and given.get("allow_all"):
        allowed += profile["executables"]
    dispatch = new_dispatch(org, run, "exec_argv", args, given)
    return dispatch | {"allowedExecutables": sorted(set(allowed))}
