"""A development daemon of the client's own, which ends with it."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import weakref
from pathlib import Path

from .errors import SetupError

_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 60


def nothing_listens(path: str) -> bool:
    """A socket that is there but closed to this user does not count."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except OSError as error:
            return isinstance(error, FileNotFoundError | ConnectionRefusedError)
    return False


class PrivateDaemon:
    def __init__(self, binary: str) -> None:
        folder = Path(tempfile.mkdtemp(prefix="sandbox-"))
        self.socket, log = str(folder / "socket"), folder / "log"
        log.touch(0o600)
        # Under root each operation has a uid of its own, which must pass through here.
        folder.chmod(0o711)
        ending = ["--until-stdin-closes", "--remove-at-end", str(folder)]
        failure = f"cannot start a private daemon ({binary})"
        try:
            with log.open("wb") as stderr:
                process = subprocess.Popen(
                    [binary, "serve", "--development", "--socket", self.socket, *ending],
                    env=os.environ | {"HUMANWORK_SANDBOX_ROOT": str(folder / "root")},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    process_group=0,  # Ctrl-C is for the caller, who then needs it to cancel
                )
        except OSError as error:
            shutil.rmtree(folder)
            advice = "put it on PATH, or name it in SANDBOX_SUPERVISOR_BIN"
            raise SetupError(f"{failure}: {error.strerror}; {advice}") from error
        self.stop = weakref.finalize(self, _stop, process, folder, os.getpid())
        deadline = time.monotonic() + _START_TIMEOUT_S
        while nothing_listens(self.socket):
            if process.poll() is not None or time.monotonic() > deadline:
                said = log.read_text(errors="replace").rstrip()
                process.kill()
                self.stop()
                raise SetupError(f"{failure}: it did not become ready\n{said}")
            time.sleep(0.005)


def _stop(process: subprocess.Popen[bytes], folder: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    process.terminate()  # a forked child may hold its stdin open
    try:
        process.communicate(timeout=_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)
