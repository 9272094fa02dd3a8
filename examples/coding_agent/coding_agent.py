"""What a coding agent does to mend a project. Each step is a new sandbox; only the state lasts."""

import argparse
import shlex
from urllib.parse import urlsplit

from sandbox_supervisor import Client, Result

PROJECT = "/workspace/state/project"
PYTHON = "/workspace/state/venv/bin/python"


def step(
    sandbox: Client, *argv: str, cwd: str = PROJECT, online: bool = False, expect: int = 0
) -> Result:
    print("$", shlex.join(argv), flush=True)
    result = sandbox.run(
        argv,
        allow=["python3"],
        profile="build",
        state=True,
        cwd=cwd,
        network="proxy-only" if online else "off",
        merge_streams=True,
        timeout=600,
    )
    if result.exit_code != expect:
        raise SystemExit(str(result))
    print(result.stdout, end="", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("origin", help="the URL of what make_origin.py made")
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()
    repository, host = f"{options.origin}/project.git", urlsplit(options.origin).netloc
    source = ["--no-index", f"--find-links={options.origin}/wheels/", f"--trusted-host={host}"]

    with Client(development=options.development) as sandbox:
        step(sandbox, "git", "clone", "-q", repository, cwd="/workspace/state", online=True)
        step(sandbox, "python3", "-m", "venv", "/workspace/state/venv")
        step(sandbox, PYTHON, "-m", "pip", "install", *source, "-rrequirements.txt", online=True)
        step(sandbox, "git", "config", "--global", "user.name", "Coding Agent")
        step(sandbox, "git", "config", "--global", "user.email", "agent@example.org")
        step(sandbox, PYTHON, "-m", "unittest", expect=1)

        print("editing stats.py")
        code = sandbox.state.read("project/stats.py")
        sandbox.state.write("project/stats.py", code.replace(b" // ", b" / "))

        step(sandbox, PYTHON, "-m", "unittest")
        step(sandbox, "git", "commit", "-qam", "Keep the mean's fraction")
        step(sandbox, "git", "log", "-1", "--stat", "--format=%an: %s")
        sandbox.delete_run()


if __name__ == "__main__":
    main()
