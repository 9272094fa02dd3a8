"""That images and snapshots open as fast at any size, and what a fork and an import cost."""

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import MIB, NO_POOL, Supervisor, command, machine

from .common import Options, daemon, in_turns, percentile, table
from .contenders import ORG, TRUE, Caller
from .latency import report
from .scale import make_files

IMAGE_MIB, SNAPSHOT_FILES, FORKS, ROUNDS = 1024, 50_000, 8, 100
IMPORT_MIB, IMPORT_FILES, IMPORT_ROUNDS = 200, 10_000, 3
COLD = "a cold start on the runtime"


def fill(root: Path, mib: int, files: int) -> Path:
    """Half of each file is random, so that it compresses about as programs do."""
    for number in range(files):
        (folder := root / f"d{number // 100}").mkdir(parents=True, exist_ok=True)
        half = mib * MIB // files // 2
        (folder / f"f{number}").write_bytes(os.urandom(half) + bytes(half))
    return root


def import_image(supervisor: Supervisor, name: str, source: Path) -> None:
    mode = ["--development"] * (not machine.production())
    place = ["--socket", str(supervisor.socket), "--org", ORG, *mode]
    command(machine.binary(), "image", "import", *place, name, source)


def snapshot_of(caller: Caller, files: int) -> str:
    box = caller.open()
    caller.command(box, make_files(files))
    snapshot = caller.request("POST", f"{box}/snapshots")
    caller.close(box)
    return str(snapshot["id"])


def disk_mib(supervisor: Supervisor) -> float:
    root = supervisor.footprint.visible_root
    return int(command("du", "-sk", "--exclude=runs.img", root).stdout.split()[0]) / 1024


def opening(options: Options) -> None:
    """Without a pool, so that the runtime's sandbox is built for the request too."""
    with daemon(NO_POOL) as supervisor:
        caller = Caller(supervisor)
        roots: dict[str, dict[str, str]] = {"`open`, the runtime": {}}
        for mib in (options.count(IMAGE_MIB // 10), options.count(IMAGE_MIB)):
            with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
                import_image(supervisor, f"mib{mib}", fill(Path(folder), mib, 10 * mib))
            roots[f"`open`, an image of {mib:,} MiB"] = {"image": f"mib{mib}"}
        for files in (options.count(SNAPSHOT_FILES // 10), options.count(SNAPSHOT_FILES)):
            before = disk_mib(supervisor)
            largest = {"snapshot": snapshot_of(caller, files)}
            roots[f"`open`, a snapshot of {files:,} files"] = largest
        size, opened = disk_mib(supervisor) - before, []

        def open_one(root: dict[str, str]) -> None:
            opened.append(caller.open(**root))

        def close_all() -> None:
            while opened:
                caller.close(opened.pop())

        sides: dict[str, Callable[[], object]] = {COLD: partial(caller.run, TRUE)}
        for label, root in roots.items():
            sides[label] = partial(open_one, root)
        report("Opening", in_turns(options.count(ROUNDS), sides, close_all), COLD)

        before = disk_mib(supervisor)
        for _ in range(FORKS):
            open_one(largest)
            caller.command(opened[-1], TRUE)
        added = disk_mib(supervisor) - before
    row = ["MiB on disk", size, added, added / size * 100]
    table("Forks of the larger snapshot:", ["", "The snapshot", f"{FORKS} forks", "%"], [row])


def importing(options: Options) -> None:
    if not shutil.which("umoci"):
        return print("(The import needs umoci, to make its image and to compare with.)\n")
    mib, files = options.count(IMPORT_MIB), options.count(IMPORT_FILES)
    with daemon(NO_POOL) as supervisor, tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        caller, work = Caller(supervisor), Path(name)
        image, rootless = f"{work}/layout:latest", ["--rootless"] * (os.geteuid() != 0)
        command("umoci", "init", "--layout", work / "layout")
        command("umoci", "new", "--image", image)
        command(
            "umoci", "insert", *rootless, "--image", image, fill(work / "tree", mib, files), "/"
        )

        def forget() -> None:
            shutil.rmtree(work / "bundle", ignore_errors=True)
            if caller.request("GET", f"/v1/sandbox/orgs/{ORG}/images")["images"]:
                caller.request("DELETE", f"/v1/sandbox/orgs/{ORG}/images/one")

        sides: dict[str, Callable[[], object]] = {
            "umoci": partial(
                command, "umoci", "unpack", *rootless, "--image", image, work / "bundle"
            ),
            "ours": partial(import_image, supervisor, "one", work / "layout"),
        }
        times = in_turns(options.count(IMPORT_ROUNDS), sides, forget)
    theirs, ours = (percentile(values, 0.5) for values in times.values())
    row = ["Median ms", theirs, ours, ours / theirs]
    title = f"A gzipped layer of {mib:,} MiB in {files:,} files:"
    table(title, ["", "`umoci unpack`", "`image import`", "Ratio"], [row])
