"""Says which limit, list or setting stopped a program. `clients/vectors` holds it to Rust's."""

import re
from collections.abc import Iterator

from ._programs import find_approved
from ._wire import Json
from .result import Hint

STDERR_TAIL_BYTES = 4096
REFUSED = re.compile("Permission denied|EACCES")
_EGRESS_HINTS_MAX = 5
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
    "stdio": ("output_cap_exceeded", "output was cut", "stdioMaxBytes"),
}
_EGRESS_ADVICE = {
    "not_listed": "add it to the profile's `egress`, and to the operation's if it has one",
    "private_address": "name its address range in the profile's `privateRanges`",
}


def explain(result: Json, sent: Json | None, profile: Json | None, stderr: str) -> list[Hint]:
    facts = [*_limits_hit(result), *_refused_egress(result)[:_EGRESS_HINTS_MAX]]
    guesses = [*_refused_program(result, sent, profile, stderr), *_offline(result, stderr)]
    return [Hint(text, False) for text in facts] + [Hint(text, True) for text in guesses]


def _limits_hit(result: Json) -> Iterator[str]:
    """Says nothing of the limit that is the result's reason, because its message does."""
    for name in result["limitsHit"]:
        if name not in _LIMITS:
            yield f"the limit {name} was reached"
            continue
        reason, what, key = _LIMITS[name]
        if name == "stdio" and result["extensions"].get("streamed") is True:
            key = "streamMaxBytes"
        if reason != result["reason"]:
            yield f"{what}; use less, or raise {key} (profile {result['profile']})"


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
    for word in reversed(re.findall("[^ :,'\"()‘’\r]+", line)):
        path = profile and find_approved(profile, word)
        if path and path not in sent["allowedExecutables"]:
            yield f"{path} is not on this operation's allowlist; add it to `allow` (--allow {path})"
            return
    if result["exitCode"] == 126 or re.search("exec|spawn|run program", line):
        yield (
            "a program was not allowed to start; add it to `allow` (--allow), or for a file in the "
            "workspace use a profile with `executableRoots`"
        )


def _offline(result: Json, stderr: str) -> Iterator[str]:
    if result["effectiveNetwork"] == "off" and result["exitCode"] != 0 and _OFFLINE.search(stderr):
        yield (
            "the network is off; ask for `proxy-only` (--network proxy-only) under a profile whose "
            "`egress` lists the host"
        )
