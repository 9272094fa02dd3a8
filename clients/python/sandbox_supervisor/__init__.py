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
    TransportError,
)
from .options import ClientOptions, ExecOptions, Limits
from .result import Artifact, Chunk, Hint, Progress, Result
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
    "TransportError",
    "Verifier",
]
