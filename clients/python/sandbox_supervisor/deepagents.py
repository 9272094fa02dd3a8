"""A live sandbox as a backend for LangChain's deepagents. It needs the extra `deepagents`."""

import errno

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileOperationError,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

from ._script import shell_argv
from .sync_sandbox import Sandbox

_TIMED_OUT, _NOT_RUN = 124, 125
_ERRORS: dict[int | None, FileOperationError] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
    errno.EINVAL: "invalid_path",
}


def _checked(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise OSError(errno.EINVAL, "it must be absolute")
    return path


def _named(error: OSError) -> str:
    return _ERRORS.get(error.errno) or str(error)


class SupervisorSandbox(BaseSandbox):  # type: ignore[misc,unused-ignore]
    """Each command gets a new shell, since deepagents' own tools must not depend on an earlier one.

    Whoever opened `sandbox` closes it. `timeout` is for commands that bring none, and 0 is none.
    """

    def __init__(self, sandbox: Sandbox, *, timeout: float = 600) -> None:
        self.sandbox, self._timeout = sandbox, timeout

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = (self._timeout if timeout is None else timeout) or None
        argv = shell_argv(command, may_lack_bash=True)
        result = self.sandbox.run(argv, timeout=seconds, merge_streams=True, check=False)
        output, code = result.stdout, result.exit_code
        if result.status != "ok":
            output += f"\n{result.reason}: {result.message}"
            code = _TIMED_OUT if result.status == "timeout" else _NOT_RUN
        elif result.signal is not None:
            code = 128 + result.signal
        return ExecuteResponse(output, code, result.raw["truncated"])

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.sandbox.files.write(_checked(path), content)
        except OSError as error:
            return FileUploadResponse(path=path, error=_named(error))
        return FileUploadResponse(path=path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path=path, content=self.sandbox.files.read(_checked(path)))
        except OSError as error:
            return FileDownloadResponse(path=path, error=_named(error))
