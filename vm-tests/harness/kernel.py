"""What the kernel says about processes, mounts, cgroups, quotas and links."""

import ctypes
import errno
import os
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

_SYS_QUOTACTL_FD = 443  # the same on every architecture
_GET_NEXT_PROJECT_QUOTA = ((ord("X") << 8 | 9) << 8) | 2  # QCMD(Q_XGETNEXTQUOTA, PRJQUOTA)
_KERNEL_THREAD = 0x00200000  # PF_KTHREAD


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    state: str

    def read(self, file: str) -> str:
        """A file of /proc/PID; empty once the process is gone."""
        try:
            with open(f"/proc/{self.pid}/{file}", errors="replace") as opened:
                return opened.read()
        except OSError:
            return ""

    def status(self) -> dict[str, str]:
        pairs = (line.partition(":") for line in self.read("status").splitlines())
        return {key: value.strip() for key, _, value in pairs}

    def uid(self) -> int:
        return int(self.status().get("Uid", "-1").split()[0])

    def cgroup(self) -> Path:
        return Path("/sys/fs/cgroup" + self.read("cgroup").rpartition("0::")[2].strip())


def process(pid: int) -> Process | None:
    """None for a kernel thread, or a process that has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read().rpartition(b") ")
    except OSError:
        return None
    fields = tail.split()
    if not fields or int(fields[6]) & _KERNEL_THREAD:
        return None
    # A multi-call coreutils names itself by its whole argv[0].
    name = head.partition(b"(")[2].decode(errors="replace").rpartition("/")[2]
    return Process(pid, int(fields[1]), name, fields[0].decode())


def processes() -> list[Process]:
    return [p for name in os.listdir("/proc") if name.isdigit() and (p := process(int(name)))]


def descendants(pid: int, among: list[Process]) -> list[Process]:
    found = [p for p in among if p.parent == pid]
    for parent in found:
        found.extend(p for p in among if p.parent == parent.pid)
    return found


def mount_points(pid: int | str = "self") -> list[str]:
    with open(f"/proc/{pid}/mountinfo", errors="replace") as table:
        return [line.split()[4] for line in table]


def cgroups_under(top: Path) -> list[Path]:
    return [Path(folder, name) for folder, names, _ in os.walk(top) for name in names]


def links() -> set[str]:
    return {name for _, name in socket.if_nameindex()}


def quota_projects(folder: Path, ids: range) -> list[int]:
    """The ids that have a limit or any usage on `folder`'s disk. Empty without quotas."""
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    record = ctypes.create_string_buffer(256)  # struct fs_disk_quota
    found: list[int] = []
    descriptor, start = os.open(folder, os.O_RDONLY), ids.start
    try:
        while syscall(_SYS_QUOTACTL_FD, descriptor, _GET_NEXT_PROJECT_QUOTA, start, record) == 0:
            project, *limits_and_usage = struct.unpack_from("=4xI6Q", record)
            if project not in ids:
                return found
            if any(limits_and_usage):
                found.append(project)
            start = project + 1
    finally:
        os.close(descriptor)
    if (code := ctypes.get_errno()) not in (errno.ENOENT, errno.ESRCH, errno.ENOSYS):
        raise OSError(code, os.strerror(code), str(folder))
    return found
