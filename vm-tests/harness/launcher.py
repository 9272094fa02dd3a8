"""Starts pytest on the scenarios, here or in guests."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import machine
from .service import Argv

# Most scenarios on the host wait for something, and one guest keeps about one CPU busy.
HOST_JOBS, GUESTS = 4, 2
# From the tools' environment: pytest, and what the Python client needs and Debian lacks.
GUEST_PACKAGES = """_pytest iniconfig jsonschema_rs packaging pluggy py.py pygments pytest
    pytest_timeout.py""".split()  # noqa: SIM905
# An emulated CPU is quicker when programs keep their addresses and fewer pages are cleared.
GUEST_KERNEL_ARGUMENTS = "norandmaps init_on_alloc=0"
NO_TESTS = 5  # pytest's exit code


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vm-tests/run", description="Run scenarios, by default here in development mode."
    )
    add = parser.add_argument
    add("patterns", nargs="*", metavar="FILE[:NAME]", help="parts of a file's and a test's name")
    add("--guest", action="store_true", help="in the QEMU guest, in production mode")
    add("--kernel", default="6.12", choices=["6.1", "6.12"], help="the guest's Linux")
    add("--append", default="", metavar="ARGS", help="for the guest's kernel command line")
    add("--production", action="store_true", help="here in production mode; harms the machine")
    add("--slow", action="store_true", help="only the scenarios marked slow")
    add("--no-skips", action="store_true", help="a skip is a failure")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="set a variable")
    add("--list", action="store_true", help="name the scenarios and run none")
    add("-x", "--fail-fast", action="store_true", help="stop at the first failure")
    jobs = f"processes or guests at once; {HOST_JOBS} or {GUESTS} for the whole suite, else 1"
    add("-j", "--jobs", type=int, help=jobs)
    options = parser.parse_intermixed_args()
    if not options.jobs:
        whole_suite = not (options.patterns or options.slow or options.production)
        options.jobs = (GUESTS if options.guest else HOST_JOBS) if whole_suite else 1
    return options


def pytest(python: str | Path, options: argparse.Namespace) -> list[str | Path]:
    """Plugins are named, so that no other on the machine changes the run."""
    argv = [python, "-m", "pytest", machine.TESTS / "scenarios"]
    argv += ["--disable-plugin-autoload", "-p", "pytest_timeout"]
    argv += [f"--scenario={pattern}" for pattern in options.patterns]
    argv += ["--slow"] * options.slow + ["--no-skips"] * options.no_skips
    return argv + ["--exitfirst"] * options.fail_fast


def run_together(commands: Sequence[Argv]) -> list[int]:
    """Their lines stay whole, and a signal reaches each, which then removes its fixtures."""
    children = [
        subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=machine.REPO) for argv in commands
    ]

    def forward(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    def relay(child: subprocess.Popen[bytes]) -> int:
        label = b"[guest %d] " % children.index(child) if len(children) > 1 else b""
        for line in child.stdout or ():
            sys.stdout.buffer.write(label + line)
            sys.stdout.buffer.flush()
        return child.wait()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
    with ThreadPoolExecutor(len(children)) as pool:
        return list(pool.map(relay, children))


def run_here(options: argparse.Namespace) -> list[int]:
    argv = pytest(machine.TOOLS_PYTHON, options)
    if options.jobs == 1:
        return run_together([argv])
    parallel = ["-p", "xdist.plugin", f"--numprocesses={options.jobs}", "--dist=loadscope"]
    codes = run_together([[*argv, *parallel, "-m", "not alone", "--durations=15"]])
    if options.fail_fast and codes[0] not in (0, NO_TESTS):
        return codes
    return codes + run_together([[*argv, "-m", "alone"]])


def run_in_guests(options: argparse.Namespace, stage: Path) -> list[int]:
    packages, claims = stage / "packages", stage / "claims"
    packages.mkdir()
    claims.mkdir()
    copied = [machine.TOOLS_PACKAGES / name for name in GUEST_PACKAGES]
    subprocess.run(["cp", "-a", *copied, packages], check=True)
    # The guest would take a minute over this.
    compiled = [packages, machine.TESTS, machine.REPO / "clients/python/sandbox_supervisor"]
    subprocess.run([machine.TOOLS_PYTHON, "-m", "compileall", "-qq", *compiled])

    settings = [f"GUEST_APPEND={GUEST_KERNEL_ARGUMENTS} {options.append}"]
    settings += [f"{k}={v}" for k, v in os.environ.items() if k.startswith("GUEST_")]
    argv: list[str | Path] = [*["sudo"] * (os.geteuid() != 0), "env", *settings]
    argv += [machine.TESTS / "guest", "--kernel", options.kernel]
    argv += ["--share", machine.REPO, "--share", stage, "--"]
    # virtiofs is slow to execute from, and a hardened unit could not see a home.
    argv += ["sh", "-c", 'install "$0" /usr/local/bin/ && exec "$@"', stage / "sandbox-supervisor"]
    argv += ["env", "SANDBOX_SUPERVISOR_BIN=/usr/local/bin/sandbox-supervisor"]
    argv += ["SANDBOX_TEST_MODE=production", f"PYTHONPATH={packages}", "PYTHONDONTWRITEBYTECODE=1"]
    argv += [*options.env, *pytest("python3", options), f"--claims={claims}", "--durations=15"]
    return run_together([argv] * options.jobs)


def main() -> int:
    options = parse_arguments()
    if not (machine.TOOLS_PACKAGES / "pytest").exists():
        sys.exit("pytest is missing: run `scripts/setup test`")
    os.environ.update(setting.split("=", 1) for setting in options.env)
    if options.production or options.guest:
        os.environ["SANDBOX_TEST_MODE"] = "production"
    if options.list:
        return subprocess.call([*pytest(machine.TOOLS_PYTHON, options), "--collect-only", "-qq"])
    # A copy does not change under a rebuild, and an ordinary user can reach it.
    folder = machine.plain_disk() if options.production else "/var/tmp"
    with tempfile.TemporaryDirectory(prefix="scenario-bin-", dir=folder) as stage:
        os.chmod(stage, 0o755)
        copy = shutil.copy(machine.binary(), Path(stage, "sandbox-supervisor"))
        os.environ["SANDBOX_SUPERVISOR_BIN"] = str(copy)
        codes = run_in_guests(options, Path(stage)) if options.guest else run_here(options)
    ran = [code for code in codes if code != NO_TESTS] or [NO_TESTS]
    return next((code for code in ran if code), 0)
