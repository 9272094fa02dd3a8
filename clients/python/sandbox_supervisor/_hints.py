"""Says which limit, list or setting stopped a program, in the protocol's names."""

import re
from collections.abc import Iterator

from ._programs import find_approved
from ._wire import Json, partial_folder
from .result import Hint

STDERR_TAIL_BYTES = 4096
REFUSED = re.compile("Permission denied|EACCES")
_EGRESS_HINTS_MAX = _PARTIALS_NAMED = 5
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_OFFLINE = re.compile(
    "Temporary failure in name resolution|Name or service not known|Could not resolve host"
    "|Network is unreachable|UnknownHostException|EAI_AGAIN|ENETUNREACH"
)
_QUOTA = "workspace_quota_exceeded"
_LIMITS = {
    "memory": ("memory_limit_exceeded", "memory reached its limit", "memoryMaxBytes"),
    "pids": ("pids_limit_exceeded", "a new process or thread was refused", "pidsMax"),
    "cpuTime": ("cpu_time_exceeded", "the CPU time ran out", "cpuTimeMs"),
    "workspace": (_QUOTA, "/tmp is full", "workspaceMaxBytes"),
    "output": (_QUOTA, "/workspace/output is full", "workspaceOutputMaxBytes"),
    "logs": (_QUOTA, "/workspace/logs is full", "workspaceLogsMaxBytes"),
    "state": (_QUOTA, "/workspace/state is full", "stateMaxBytes"),
    "shm": (_QUOTA, "/dev/shm is full", "shmMaxBytes"),
    "stdio": ("output_cap_exceeded", "output was cut", "stdioMaxBytes"),
}
# The unit of each limit that a dispatch can ask for, and the step that it is rounded down to.
_ASKED = {
    "timeoutMs": (" ms", 1),
    "memoryMaxBytes": (" bytes", 64 << 10),
    "pidsMax": ("", 1),
    "cpuTimeMs": (" ms", 1),
    "stackBytes": (" bytes", 64 << 10),
}
_EGRESS_ADVICE = {
    "not_listed": "add it to the profile's `egress`, and to the operation's if it has one",
    "private_address": "name its address range in the profile's `privateRanges`",
}


def explain(result: Json, sent: Json | None, profile: Json | None, stderr: str) -> list[Hint]:
    facts = [*_limits_hit(result), *_lowered(result, sent), *_killed(result)]
    facts += [*_refused_egress(result)[:_EGRESS_HINTS_MAX], *_skipped(result), *_partial(result)]
    guesses = [*_refused_program(result, sent, profile, stderr), *_offline(result, stderr)]
    return [Hint(text, False) for text in facts] + [Hint(text, True) for text in guesses]


def _limits_hit(result: Json) -> Iterator[str]:
    """Says nothing of the limit that is the result's reason, because its message does."""
    for name in result["limitsHit"]:
        if name not in _LIMITS:
            yield f"the limit {name} was reached"
            continue
        if name == "stdio" and not result["truncated"]:
            continue
        reason, what, key = _LIMITS[name]
        if name == "stdio" and result["extensions"].get("streamed") is True:
            key = "streamMaxBytes"
        if reason != result["reason"]:
            yield f"{what}; use less, or raise {key} (profile {result['profile']})"


def _lowered(result: Json, sent: Json | None) -> Iterator[str]:
    if sent is None or result["limits"] is None:
        return
    wishes = {**(sent["args"].get("limits") or {}), "timeoutMs": sent.get("timeoutMs")}
    for key, (unit, step) in _ASKED.items():
        asked, given = wishes.get(key), result["limits"][key]
        if asked is not None and given is not None and asked - given >= step:
            most = f"the most that the profile {result['profile']} allows"
            yield f"{key} was lowered from {asked} to {given}{unit}, {most}"


def _killed(result: Json) -> Iterator[str]:
    if count := result["extensions"].get("killedProcesses"):
        yield f"processes that outlived the program were killed ({count}); make it wait for them"


def _skipped(result: Json) -> Iterator[str]:
    for entry in (result["payload"] or {}).get("skipped", ()):
        which = f'"{entry["path"]}" was not stored as an output ({entry["reason"]}): '
        yield _CONTROL.sub("?", which * (entry["reason"] != "more") + entry["message"])


def _partial(result: Json) -> Iterator[str]:
    folder, paths = partial_folder(result["id"]), (file["path"] for file in result["artifacts"])
    if names := [f'"{path[len(folder) + 1 :]}"' for path in paths if path.startswith(f"{folder}/")]:
        more = f" and {len(names) - _PARTIALS_NAMED} more" * (len(names) > _PARTIALS_NAMED)
        yield f"partial outputs are kept under {folder}: {', '.join(names[:_PARTIALS_NAMED])}{more}"


def _refused_egress(result: Json) -> list[str]:
    texts: dict[tuple[str, int], str] = {}
    for record in (record for record in result["egress"] if not record["allowed"]):
        # The program chose the name, and this text may reach a terminal.
        target = f"{re.sub('[^!-~]', '?', record['host'])}:{record['port']}"
        reason = record["reason"] or "refused"
        advice = _EGRESS_ADVICE.get(reason, "no setting allows this")
        text = f"the proxy refused {target} ({reason}); {advice}"
        texts.setdefault((record["host"], record["port"]), text)
    return list(texts.values())


def _refused_program(
    result: Json, sent: Json | None, profile: Json | None, stderr: str
) -> Iterator[str]:
    """The kernel does not report a child's refused execve, so this reads its parent's complaint."""
    line = next(filter(REFUSED.search, reversed(stderr.split("\n"))), None)
    if sent is None or line is None:
        return
    about_exec = result["exitCode"] == 126 or re.search("exec|spawn|run program", line)
    if sent["args"].get("allowAll"):
        if about_exec and result["extensions"].get("allowAll") != "any_program":
            yield (
                "a program could not start, although all that the profile approves was allowed; "
                "make the file executable, or use a profile that approves it"
            )
        return
    for word in reversed(re.findall("[^ :,'\"()‘’\r]+", line)):
        path = profile and find_approved(profile, word)
        if path and path not in sent["allowedExecutables"]:
            yield f"{path} is not on this operation's allowlist; add it to allowedExecutables"
            return
    if about_exec:
        yield (
            "a program was not allowed to start; add it to allowedExecutables, or for a file in "
            "the workspace use a profile with `executableRoots`"
        )


def _offline(result: Json, stderr: str) -> Iterator[str]:
    if result["effectiveNetwork"] == "off" and result["exitCode"] != 0 and _OFFLINE.search(stderr):
        yield (
            "the network is off; ask for the network `proxy-only` under a profile whose "
            "`egress` lists the host"
        )
