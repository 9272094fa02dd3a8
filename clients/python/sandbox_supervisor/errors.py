"""All that can go wrong, with a class for each status but `ok`."""

from .result import Result


class SandboxError(Exception):
    """The base of every error that this package raises itself."""

    def __reduce__(self) -> tuple[object, ...]:
        # The default would call the constructor with the message alone, and break a process pool.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class OperationError(SandboxError):
    """An operation did not end `ok`. `result` is None only if no supervisor was asked."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class OperationDenied(OperationError):
    """Policy refused it."""


class ProgramNotFound(OperationDenied):
    """A bare name is no program that the profile approves."""


class OperationTimedOut(OperationError):
    """Its deadline passed, or its CPU time ran out."""


class OperationCancelled(OperationError):
    """It was cancelled."""


class OperationFailed(OperationError):
    """The status `error`: it hit a limit, or the sandbox failed."""


class RequestRefused(SandboxError):
    """The request was refused with `code`, such as `not_found`, and there is no result."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(f"{message} ({code})")
        self.code, self.field = code, field


class SandboxEnded(RequestRefused):
    """The live sandbox takes no more commands. The message says why it ended."""


class EvidenceError(SandboxError):
    """A result came, and must not be believed: its `field` breaks `rule`."""

    def __init__(self, rule: str, field: str, detail: str) -> None:
        super().__init__(f"the result does not verify: {field}: {detail}")
        self.rule, self.field, self.detail = rule, field, detail


class TransportError(SandboxError):
    """No whole answer came. With `may_have_been_sent`, an operation may have run or be running."""

    def __init__(self, message: str, may_have_been_sent: bool = True) -> None:
        super().__init__(message)
        self.may_have_been_sent = may_have_been_sent


class ProtocolError(SandboxError):
    """The answer is not one that the protocol allows."""

    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status


class SetupError(SandboxError):
    """An option, a key or a private daemon is unusable."""


class SkippedWarning(UserWarning):
    """An upload or a download left an entry out, or saved it under another name."""


BY_STATUS: dict[str, type[OperationError]] = {
    "denied": OperationDenied,
    "timeout": OperationTimedOut,
    "cancelled": OperationCancelled,
    "error": OperationFailed,
}
