"""The keyword arguments that the sync and the async client share."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

LocalPath = str | PathLike[str]
Argv = Sequence[str | PathLike[str]]
# A path in this run, or {"path", "run"?, "as"?}.
Input = str | Mapping[str, str]


class ClientOptions(TypedDict, total=False):
    """Where the service is, and what to trust.

    socket        the daemon's; else $HUMANWORK_SANDBOX_SUPERVISOR_SOCK, else the standard one
    url, token    a gateway or a worker, in place of the socket
    ca_file       certificate authorities for https, in place of the system's
    org, run      the org (`local`) and the run (a new one) that this client works in
    expire        seconds after its last use that the run goes; a day for a new run, else never
    max_wait      seconds that a dispatch waits for a busy service; else as long as it takes
    trusted_keys  PEM, or a Path to it; else the daemon's, or over TCP those pinned at first use
    pin_file      where keys are pinned; else under $XDG_STATE_HOME/sandbox-supervisor/keys
    manifest      the manifest, parsed, whose hash and limits results must have
    pins          accepted hashes by a result's field, such as `bwrapHash`
    development   accept development results, and start a private daemon if none listens
    binary        the private daemon's program; else $SANDBOX_SUPERVISOR_BIN, else from PATH
    verify        False believes whatever answers
    """

    socket: LocalPath
    url: str
    token: str
    ca_file: LocalPath
    org: str
    run: str
    expire: int | None
    max_wait: float | None
    trusted_keys: str | bytes | PathLike[str]
    pin_file: LocalPath
    manifest: Mapping[str, Any]
    pins: Mapping[str, Sequence[str]]
    development: bool
    binary: LocalPath
    verify: bool


class Limits(TypedDict, total=False):
    """Each can only narrow the profile's."""

    memory_max_bytes: int
    pids_max: int
    cpu_time_ms: int
    stack_bytes: int


class WireLimits(TypedDict, total=False):
    """`Limits` as the protocol spells them."""

    memoryMaxBytes: int
    pidsMax: int
    cpuTimeMs: int
    stackBytes: int


class ExecOptions(TypedDict, total=False):
    """How to run a program. The rest are `exec_argv`'s arguments under Python's spelling.

    allow      other programs that it may start, by path or bare name
    allow_all  let it start all that the profile approves
    timeout    the deadline in seconds (30)
    """

    allow: Argv
    allow_all: bool
    timeout: float
    stdin: str | bytes
    inputs: Sequence[Input]
    outputs: Sequence[str]
    cwd: str
    profile: str
    limits: Limits | WireLimits
    stdin_from: Input
    stdout_to: str
    stderr_to: str
    on_output_cap: Literal["store", "kill", "truncate"]
    merge_streams: bool
    stdio_max_bytes: int
    network: Literal["off", "proxy-only"]
    egress: Sequence[str]
    state: bool
    id: str
    correlation_id: str
