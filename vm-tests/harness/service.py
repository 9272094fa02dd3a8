"""Long-running programs of a scenario: a plain child, or a systemd unit."""

import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import machine
from .dispatch import fresh
from .waiting import wait_for

Argv = Sequence[str | Path]
UNIT_FOLDER = Path("/run/systemd/system")


def free_port() -> int:
    """Left in TIME_WAIT: a server can bind it, and the kernel gives it to no other scenario."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


def _options(env: Mapping[str, str] | None, user: str | None) -> dict[str, Any]:
    # The developer's own settings must not steer a scenario to a real daemon.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HUMANWORK_SANDBOX_")}
    options: dict[str, Any] = {"env": {**inherited, **(env or {})}}
    if user:
        options |= {"user": user, "group": pwd.getpwnam(user).pw_gid, "extra_groups": []}
    return options


def command(
    *argv: str | Path,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    cwd: Path | None = None,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Runs to the end and captures the output. With `check`, a failure shows that output."""
    done = subprocess.run(
        argv, input=stdin, capture_output=True, errors="replace", cwd=cwd, **_options(env, user)
    )
    if check and done.returncode != 0:
        raise AssertionError(f"{argv} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def cli(*args: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs `sandbox-supervisor ARGS`; the caller judges the exit code."""
    return command(machine.binary(), *args, check=False, **options)


class Child:
    """A background process whose stdout and stderr go to `log_file`."""

    def __init__(
        self,
        argv: Argv,
        log_file: Path,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> None:
        self.log_file = log_file
        with log_file.open("ab") as log:
            self.process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **_options(env, user)
            )
        self.pid = self.process.pid

    def running(self) -> bool:
        return self.process.poll() is None

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def wait(self) -> int:
        """The exit code, or minus the signal."""
        return self.process.wait(120)

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def close(self) -> None:
        self.signal(signal.SIGTERM)
        try:
            self.wait()
        finally:
            self.signal(signal.SIGKILL)


def _quoted(word: str | Path) -> str:
    escaped = str(word).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def _journal_line(entry: dict[str, Any]) -> str:
    """The message, then the structured fields that a program added."""
    noise = ("_", "CODE_", "PRIORITY", "SYSLOG_", "TARGET", "MESSAGE")
    fields = [f"{k}={v}" for k, v in entry.items() if not k.startswith(noise)]
    return " ".join([str(entry.get("MESSAGE")), *(fields if entry.get("_PID") != "1" else [])])


class Unit:
    """A copy of a unit under a fresh name, with a drop-in for its command and `settings`."""

    def __init__(
        self,
        text: str,
        argv: Argv,
        env: Mapping[str, str] | None = None,
        settings: Sequence[str] = (),
    ) -> None:
        self.name = f"{fresh('scenario')}.service"
        self.drop_ins = UNIT_FOLDER / f"{self.name}.d"
        self.drop_ins.mkdir(parents=True)
        lines = [
            "[Service]",
            "Restart=no",
            "TimeoutStartSec=180",
            "ExecStart=",
            "ExecStart=" + " ".join(map(_quoted, argv)).replace("$", "$$"),
            *(f"Environment={_quoted(f'{k}={v}')}" for k, v in (env or {}).items()),
            *settings,
        ]
        (self.drop_ins / "scenario.conf").write_text("\n".join(lines) + "\n")
        (UNIT_FOLDER / self.name).write_text(text)
        # systemd lists the folder again only if its mtime differs, and the kernel's own stamp
        # moves once a tick: a listing made between the two writes above would stay in use.
        os.utime(UNIT_FOLDER, ns=(time.time_ns(), time.time_ns()))
        self.start()

    def start(self) -> None:
        """Whether that worked is for `running` to say."""
        started = command("systemctl", "start", self.name, check=False)
        shown = self.show("LoadState", "MainPID", "ControlGroup")
        # The journal has nothing on such a unit, and it must not pass for a refusal to serve.
        if shown["LoadState"] != "loaded":
            raise AssertionError(f"{self.name} is {shown['LoadState']}: {started.stderr}")
        self.pid = int(shown["MainPID"])
        self.cgroup = Path("/sys/fs/cgroup" + shown["ControlGroup"]) if self.pid else None

    def show(self, *properties: str) -> dict[str, str]:
        lines = command("systemctl", "show", "-p", ",".join(properties), self.name).stdout
        return dict(line.split("=", 1) for line in lines.splitlines())

    def running(self) -> bool:
        return self.pid != 0 and os.path.exists(f"/proc/{self.pid}")

    def signal(self, number: int) -> None:
        if self.running():
            os.kill(self.pid, number)

    def wait(self) -> int:
        """The exit code, or minus the signal."""
        wait_for(lambda: not self.running(), f"{self.name} to exit")

        def settled() -> dict[str, str] | None:
            shown = self.show("ActiveState", "ExecMainCode", "ExecMainStatus")
            return shown if shown["ActiveState"] in ("inactive", "failed") else None

        shown = wait_for(settled, f"{self.name} to stop")
        status = int(shown["ExecMainStatus"])
        return status if int(shown["ExecMainCode"]) == os.CLD_EXITED else -status

    def log(self) -> str:
        command("journalctl", "--sync")
        lines = command("journalctl", "--all", "-o", "json", "-u", self.name).stdout
        return "\n".join(_journal_line(json.loads(line)) for line in lines.split("\n") if line)

    def close(self) -> None:
        command("systemctl", "stop", self.name, check=False)
        (UNIT_FOLDER / self.name).unlink(missing_ok=True)
        shutil.rmtree(self.drop_ins, ignore_errors=True)
