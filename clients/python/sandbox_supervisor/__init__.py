"""Run hostile code through Sandbox Supervisor, and verify its signed evidence."""

from .aio import AsyncClient, AsyncFiles, AsyncOperation
from .errors import (
    EvidenceError,
    OperationCancelled,
    OperationDenied,
    OperationError,
    OperationFailed,
    OperationTimedOut,
    ProgramNotFound,
    ProtocolError,
    RequestRefused,
    SandboxError,
    SetupError,
    SkippedWarning,
    TransportError,
)
from .options import ClientOptions, ExecOptions, Limits
from .result import Artifact, Chunk, Hint, Listing, Node, Progress, Result, Skipped
from .sync import Client, Files, Operation
from .verify import Verifier

__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncFiles",
    "AsyncOperation",
    "Chunk",
    "Client",
    "ClientOptions",
    "EvidenceError",
    "ExecOptions",
    "Files",
    "Hint",
    "Limits",
    "Listing",
    "Node",
    "Operation",
    "OperationCancelled",
    "OperationDenied",
    "OperationError",
    "OperationFailed",
    "OperationTimedOut",
    "ProgramNotFound",
    "Progress",
    "ProtocolError",
    "RequestRefused",
    "Result",
    "SandboxError",
    "SetupError",
    "Skipped",
    "SkippedWarning",
    "TransportError",
    "Verifier",
]
