"""Prepares a repository and its dependencies once, and tests a patch in each of eight forks.

cachetools 2.0.1 takes a base class from where Python 3.10 no longer has it.
"""

import argparse
import asyncio
from pathlib import Path

from sandbox_supervisor import AsyncClient, AsyncSandbox

PREPARE = """
python3 -m venv ~/venv && ~/venv/bin/pip install -q --no-index --find-links ~/downloads pytest &&
mkdir ~/project && cd ~/project && tar xzf ~/downloads/cachetools-2.0.1.tar.gz --strip 1 &&
git init -q && git add -A
"""
# What eight attempts make of it: the module to import, and the base class.
ATTEMPTS = [
    ("collections.abc", "collections.abc.MutableMapping"),
    ("collections.abc", "collections.abc.Mapping"),
    ("collections.abc", "collections.abc.Collection"),
    ("collections.abc", "collections.abc.MutableSequence"),
    ("typing", "typing.MutableMapping"),
    ("collections.abc", "collections.abc.MutableSet"),
    ("collections", "object"),
    ("collections", "collections.MutableMap"),
]
PATCH = """\
--- a/cachetools/abc.py
+++ b/cachetools/abc.py
@@ -3 +3 @@
-import collections
+import {module}
@@ -8 +8 @@
-class DefaultMapping(collections.MutableMapping):
+class DefaultMapping({base}):
"""


async def roll_out(box: AsyncSandbox, module: str, base: str) -> str:
    async with box:
        patch = PATCH.format(module=module, base=base)
        applied = await box.run(["git", "apply", "--unidiff-zero"], cwd="project", stdin=patch)
        if applied.exit_code != 0:
            return f"{base}: does not apply: {applied}"
        tests = await box.shell("cd project && ~/venv/bin/python -m pytest -q -x --tb=no tests")
        verdict = "passes" if tests.exit_code == 0 else "fails"
        return f"{base}: {verdict} ({tests.stdout.splitlines()[-1]})"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("downloads", type=Path, help="the folder with cachetools and pytest")
    parser.add_argument("--image", help="one with Python and git; else the host's programs")
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()

    async with AsyncClient(development=options.development) as client:
        async with client.open(image=options.image) as box:
            await box.files.upload(options.downloads, "downloads")
            if (prepared := await box.shell(PREPARE)).exit_code != 0:
                raise SystemExit(str(prepared))
            forks = await box.fork(len(ATTEMPTS))
        rollouts = (roll_out(fork, *one) for fork, one in zip(forks, ATTEMPTS, strict=True))
        print(*await asyncio.gather(*rollouts), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
