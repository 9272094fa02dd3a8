"""Turns a command, as a person writes it, into a dispatch with exact paths."""

import base64
import math
import os
import posixpath
from collections.abc import Mapping
from typing import Any

from ._shared import ADVICE, say
from ._spelling import ARGS, LIMITS, TOP
from ._wire import Json, fresh_name
from .errors import ProgramNotFound, RequestRefused
from .options import Argv, ExecOptions

_LOOKUP = ADVICE["lookup"]


def refuse_unknown(given: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := given.keys() - known:
        raise TypeError(f"there is no option {min(unknown)}; there are {', '.join(sorted(known))}")


def find_approved(profile: Json, name: str) -> str | None:
    """The approved executable that a path, or a bare name on the profile's PATH, stands for."""
    if "/" not in name:
        candidates = [f"{folder}/{name}" for folder in profile["path"]]
    else:
        candidates = [to + name for start, to in _LOOKUP["prefixes"] if name.startswith(start)]
    return next((path for path in candidates if path in profile["executables"]), None)


def _resolve(program: str, args: Json, profile: Json | None) -> str:
    """An unapproved path is sent all the same: refusing is the supervisor's job."""
    if profile and (approved := find_approved(profile, program)):
        return approved
    if profile and "/" not in program:
        name = args.get("profile", "default").removesuffix("+probe")
        raise ProgramNotFound(say("notFound", program, name, name))
    folder: str = args.get("cwd", _LOOKUP["cwd"]) if "/" in program else _LOOKUP["bareFolder"]
    return posixpath.normpath(posixpath.join(folder, program))


def _words(argv: Argv) -> list[str]:
    if isinstance(argv, str | bytes | os.PathLike):
        raise TypeError("argv and allow are lists, such as ['ls', '-l']: no shell splits a string")
    return [os.fsdecode(word) for word in argv]


def _wire_limits(limits: Mapping[str, int]) -> Json:
    others = {key: value for key, value in limits.items() if key not in LIMITS.values()}
    refuse_unknown(others, frozenset(LIMITS))
    if twice := next((key for key in others if LIMITS[key] in limits), None):
        raise TypeError(f"{twice} and {LIMITS[twice]} are the same limit; give one")
    return {LIMITS.get(key, key): value for key, value in limits.items()}


def new_dispatch(org: str, run: str, op: str, args: Json, options: Mapping[str, Any]) -> Json:
    name = options.get("id") or fresh_name("op")
    dispatch: Json = {"id": name, "orgId": org, "runId": run, "correlationId": name, "op": op}
    dispatch |= {"args": args, "network": "off", "allowedExecutables": []}
    dispatch |= {wire: options[key] for key, wire in TOP.items() if options.get(key) is not None}
    if options.get("timeout") is not None:
        if not 0 < options["timeout"] < math.inf:
            rule = "must be a number of seconds above 0"
            raise RequestRefused("invalid_request", f"timeout: {rule}", "timeoutMs")
        dispatch["timeoutMs"] = math.ceil(options["timeout"] * 1000)
    return dispatch


def exec_dispatch(org: str, run: str, argv: Argv, options: ExecOptions, profiles: Json) -> Json:
    given: Json = {key: value for key, value in options.items() if value is not None}
    refuse_unknown(given, ExecOptions.__optional_keys__)
    words, allow = _words(argv), _words(given.get("allow", ()))
    if not words:
        raise TypeError("argv is empty: it must name a program")
    args = {wire: given[key] for key, wire in ARGS.items() if key in given}
    if "limits" in args:
        args["limits"] = _wire_limits(args["limits"])
    if "cwd" in args:
        args["cwd"] = posixpath.normpath(posixpath.join("/workspace", args["cwd"]))
    args.setdefault("onOutputCap", "store")
    if isinstance(stdin := given.get("stdin"), bytes | bytearray):
        args |= {"stdin": base64.b64encode(stdin).decode(), "stdinEncoding": "base64"}
    elif stdin is not None:
        args["stdin"] = stdin
    profile = profiles.get(args.get("profile", "default").removesuffix("+probe"))
    if profile and given.get("allow_all"):
        every = [*profile["executables"], *profile.get("otherPrograms", ())]
        profile = profile | {"executables": every}
    allowed = [_resolve(program, args, profile) for program in (words[0], *allow)]
    args["argv"] = [allowed[0], *words[1:]]
    dispatch = new_dispatch(org, run, "exec_argv", args, given)
    return dispatch | {"allowedExecutables": sorted(set(allowed))}
