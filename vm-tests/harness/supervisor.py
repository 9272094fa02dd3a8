"""A daemon with a root, a socket, a configuration and a manifest of its own."""

import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import kernel, machine
from .api import Api
from .dispatch import Json
from .leftovers import Footprint
from .service import Argv, Child, Unit, cli, command
from .settings import MIB, build_manifest, merged, to_toml
from .waiting import wait_for

_UNIT_NAME = "sandbox-supervisor.service"
_PLAIN_UNIT = "[Service]\nType=notify\nDelegate=yes\nKillMode=mixed\nTasksMax=infinity\n"
_FIRST_UID, _UIDS_APART = 15 << 26, 65_536


def _claim_uids() -> tuple[range, int]:
    """A range that no other fixture on this machine has, and the descriptor that holds it."""
    for slot in itertools.count():
        lock_file = machine.plain_disk() / f"scenario-uids-{slot}.lock"
        lock = os.open(lock_file, os.O_RDONLY | (0 if lock_file.exists() else os.O_CREAT), 0o644)
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            first = _FIRST_UID + slot * _UIDS_APART
            return range(first, first + _UIDS_APART), lock
        os.close(lock)
    raise AssertionError("unreachable")


class Supervisor(Api):
    """In production mode a systemd unit, otherwise `serve --development`.

    config, manifest  changes to merge into each; see `settings.merged`
    profiles          changes by profile name; a new name starts as a copy of `default`
    quotas            False puts the root on a disk without quotas, so the daemon makes an image
    disk              a folder to put the root in, instead
    development       whether to pass `--development`
    systemd           False runs a plain child in production mode too
    user              who runs the plain child
    wrapper           words to put before the command, such as `ip netns exec NAME`
    unit              more lines for the unit's `[Service]`
    """

    def __init__(
        self,
        *,
        config: Json | None = None,
        manifest: Json | None = None,
        profiles: Mapping[str, Json] | None = None,
        env: Mapping[str, str] | None = None,
        quotas: bool = True,
        disk: Path | None = None,
        development: bool | None = None,
        systemd: bool | None = None,
        user: str | None = None,
        wrapper: Argv = (),
        unit: Sequence[str] = (),
    ) -> None:
        self.development = not machine.production() if development is None else development
        self.systemd = machine.production() and not self.development if systemd is None else systemd
        self.env, self.user, self.wrapper, self.unit = dict(env or {}), user, wrapper, unit
        self.manifest = build_manifest(manifest, profiles)
        on_xfs = machine.production() and quotas
        disk = disk or (machine.quota_disk() if on_xfs else machine.plain_disk())
        self.home = Path(tempfile.mkdtemp(prefix="supervisor-", dir=disk))
        self.home.chmod(0o755)
        if user:
            shutil.chown(self.home, user)
        self.root = self.home / "root"
        self.socket = self.home / "supervisor.sock"
        self.config_file = self.home / "config.toml"
        self.manifest_file = self.home / "manifest.json"
        self.uids, self._uid_lock = _claim_uids()
        self.options: Argv = ()  # more for `serve`
        self.service: Child | Unit | None = None
        self._links_before = frozenset(kernel.links())
        super().__init__(self.socket)

        self.manifest_file.write_text(json.dumps(self.manifest, indent=2))
        defaults = {
            "root": self.root,
            "socket": self.socket,
            "manifest": self.manifest_file,
            "uids": {"first": self.uids.start},
            # A machine that is not disposable gets no loop mount.
            "disk": {"imageBytes": 4096 * MIB if machine.production() else 0},
        }
        self.config = merged(defaults, config)
        self.config_file.write_text(to_toml(self.config))

    def launch(self, env: Mapping[str, str] | None = None) -> Child | Unit:
        """Starts the daemon without expecting it to serve. `env` is for this start alone."""
        if self.service:
            self.service.close()
        argv = [*self.wrapper, machine.binary(), "serve", "--config", self.config_file]
        argv += [*self.options, *["--development"] * self.development]
        env = {**self.env, **(env or {})}
        if self.systemd:
            rendered = machine.units() / _UNIT_NAME
            text = rendered.read_text() if rendered.exists() else _PLAIN_UNIT
            self.service = Unit(text, argv, env, [f"ReadWritePaths={self.home}", *self.unit])
        else:
            self.service = Child(argv, self.home / "log", env, self.user)
        return self.service

    def start(self, env: Mapping[str, str] | None = None) -> "Supervisor":
        service = self.launch(env)
        wait_for(lambda: not service.running() or self.listening(), "the daemon's socket")
        if not service.running():
            raise AssertionError(f"the daemon did not start:\n{service.log()}")
        return self

    @property
    def daemon(self) -> Child | Unit:
        assert self.service, "the daemon was never started"
        return self.service

    @property
    def pid(self) -> int:
        return self.daemon.pid

    def running(self) -> bool:
        return self.service is not None and self.service.running()

    def stop(self, number: int = signal.SIGTERM) -> int:
        """Signals the daemon and returns its exit code, or minus the signal that ended it."""
        self.daemon.signal(number)
        code = self.daemon.wait()
        # A child that had not reached its exec holds the socket a moment longer.
        wait_for(lambda: not self.listening(), "the daemon's socket to close")
        return code

    def log(self) -> str:
        return self.service.log() if self.service else ""

    def cli(self, *args: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs `sandbox-supervisor ARGS` with this daemon's socket in its environment."""
        env = {"HUMANWORK_SANDBOX_SUPERVISOR_SOCK": str(self.socket), **options.pop("env", {})}
        return cli(*args, env=env, **options)

    @property
    def footprint(self) -> Footprint:
        cgroup = self.service.cgroup if isinstance(self.service, Unit) else None
        cgroup = Path(self.config["cgroupRoot"]) if "cgroupRoot" in self.config else cgroup
        pid = self.pid if self.running() else None
        return Footprint(pid, self.root, self.uids, cgroup, self._links_before)

    def workspace(self, process: kernel.Process) -> Path:
        """The host's folder of the sandbox that holds a process."""
        mounts = (line.split() for line in process.read("mountinfo").splitlines())
        (output,) = (Path(mount[3]) for mount in mounts if mount[4] == "/workspace/output")
        return next(path for path in self.footprint.parked() if path.name == output.parent.name)

    def wait_for_program(self, name: str) -> kernel.Process:
        """A process of that name in one of this daemon's sandboxes, once there is one."""
        return wait_for(
            lambda: next((p for p in self.footprint.processes() if p.name == name), None),
            f"{name} to start",
        )

    def memory_bytes(self) -> int:
        """The daemon's resident memory that no file backs."""
        daemon = kernel.process(self.pid)
        assert daemon, "the daemon is gone"
        return int(daemon.status()["RssAnon"].split()[0]) << 10

    def assert_nothing_remains(self) -> None:
        """No process, cgroup, mount, folder, quota record or link is left of any operation.

        With the pool off this looks once. With it on, it waits for the pool to settle.
        """
        found = self.footprint.leftovers()
        if self.config.get("pool", {}).get("max") == 0:
            found |= {"parked": parked} if (parked := self.footprint.parked()) else {}
        elif found:
            with suppress(AssertionError):
                wait_for(lambda: not self.footprint.leftovers(), "the pool to settle", 30)
                return
            found = self.footprint.leftovers()
        if found:
            raise AssertionError(f"left behind: {found}")

    def close(self) -> None:
        """Stops the daemon and removes all that it made."""
        try:
            if self.service:
                self.service.close()
        finally:
            for point in reversed(kernel.mount_points()):
                if point.startswith(f"{self.home}/"):
                    command("umount", "--lazy", point)
            command("rm", "-rf", "--one-file-system", self.home, check=False)
            os.close(self._uid_lock)
