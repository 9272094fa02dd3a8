"""What a daemon holds on the host, set against what its parked sandboxes account for."""

import os
from dataclasses import dataclass
from pathlib import Path

from . import kernel

# All that a parked sandbox runs: bubblewrap outside, and one of the two Zig programs inside.
_PARKED_PROCESSES = 2
_PARKED_PROJECTS = 3
_STATE_PROJECTS = range(0x6000_0000, 0x8000_0000)


def _first_project(uid: int) -> int:
    return 0x4000_0000 + uid % (1 << 27) * 4


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


@dataclass(frozen=True)
class Footprint:
    """Where to look for what one daemon made."""

    pid: int | None
    root: Path
    uids: range
    cgroup: Path | None
    links_before: frozenset[str]

    @property
    def visible_root(self) -> Path:
        """The root with the daemon's own mounts, which a hardened unit keeps private."""
        return Path(f"/proc/{self.pid}/root{self.root}") if self.pid else self.root

    def parked(self) -> list[Path]:
        folders = (self.visible_root / "parked", self.visible_root / "runs/.parked")
        return [folder / name for folder in folders for name in _names(folder)]

    def processes(self) -> list[kernel.Process]:
        """Every process of a sandbox, even one that has lost its parent."""
        # A zombie that pid 1 is slow to reap is not the daemon's doing.
        everything = [p for p in kernel.processes() if (p.parent, p.state) != (1, "Z")]
        own = kernel.descendants(self.pid, everything) if self.pid else []
        orphans = [p for p in everything if p.parent == 1 and p.pid != self.pid and self._made(p)]
        return [
            *own,
            *orphans,
            *(d for o in orphans for d in kernel.descendants(o.pid, everything)),
        ]

    def _made(self, process: kernel.Process) -> bool:
        status = process.status()
        if int(status.get("Uid", "0").split()[0]) in self.uids:
            return True
        nested = len(status.get("NSpid", "").split()) > 1
        return nested and f"/{self.root.parent.name}/" in process.read("mountinfo")

    def folders(self) -> list[str]:
        """What lies in `runs/` besides the daemon's own folders."""
        return [name for name in _names(self.visible_root / "runs") if not name.startswith(".")]

    def mounts(self) -> list[str]:
        points = {*kernel.mount_points(), *kernel.mount_points(self.pid or "self")}
        inside = (point for point in points if point.startswith(f"{self.root}/"))
        return sorted(point for point in inside if point != f"{self.root}/runs")

    def cgroups(self) -> list[Path]:
        parents = self.cgroup.glob("sandboxes-*") if self.cgroup else ()
        return [cgroup for parent in parents for cgroup in kernel.cgroups_under(parent)]

    def quota_projects(self) -> list[int]:
        runs = self.visible_root / "runs"
        ids = range(_first_project(self.uids.start), _first_project(self.uids[-1]))
        return kernel.quota_projects(runs, ids) if self.cgroup and runs.exists() else []

    def state_projects(self) -> list[int]:
        """Those of every daemon on this disk."""
        runs = self.visible_root / "runs"
        return kernel.quota_projects(runs, _STATE_PROJECTS) if self.cgroup else []

    def links(self) -> list[str]:
        return sorted(name for name in kernel.links() - self.links_before if name.startswith("sbx"))

    def leftovers(self) -> dict[str, object]:
        """Each kind of which there is more than the pool explains."""
        parked = len(self.parked())
        kinds: dict[str, tuple[list[object], int]] = {
            "processes": ([*self.processes()], parked * _PARKED_PROCESSES),
            "folders": ([*self.folders()], 0),
            "mounts": ([*self.mounts()], 0),
            "cgroups": ([*self.cgroups()], parked),
            "quota projects": ([*self.quota_projects()], parked * _PARKED_PROJECTS),
            "links": ([*self.links()], 0),
        }
        found: dict[str, object] = {k: all for k, (all, due) in kinds.items() if len(all) > due}
        if len(kinds["processes"][0]) < parked * _PARKED_PROCESSES:
            found["parked workspaces without a sandbox"] = self.parked()
        return found
