"""Mends a real project in one live sandbox, in twenty shell commands as a model would write them.

cachetools 2.0.1 is from 2017, and its tests fail on Python 3.10 and later.
"""

import argparse
from pathlib import Path

from sandbox_supervisor import Client

COMMANDS = [
    "pwd && ls -la",
    "tar xzf cachetools-2.0.1.tar.gz && cd cachetools-2.0.1",
    "find . -name '*.py' | sort | xargs wc -l",
    "git init -q && git config user.name Agent && git config user.email agent@example.org",
    "echo __pycache__ >.gitignore; git add -A && git commit -qm Import && git log --oneline",
    "python3 -m venv --without-pip ~/venv && source ~/venv/bin/activate && which python",
    "python --version; cat tox.ini | head -20",
    'run_tests() { python -m unittest "$@" 2>&1 | tail -n 8; return "${PIPESTATUS[0]}"; }',
    "run_tests discover",
    "python -c 'import cachetools'",
    'grep -rn "collections\\." --include="*.py" cachetools/',
    "sed -n '1,12p' cachetools/abc.py",
    """cat > /tmp/fix.py <<'EOF'
from pathlib import Path

path = Path("cachetools/abc.py")
text = path.read_text().replace("(collections.MutableMapping)", "(MutableMapping)")
text = text.replace("import collections\\n", "from collections.abc import MutableMapping\\n")
path.write_text(text)
EOF
python /tmp/fix.py""",
    "git diff",
    "export PYTHONWARNINGS=error::DeprecationWarning",
    "run_tests tests.test_lru -v",
    "set -e; for name in cache lfu rr ttl; do run_tests tests.test_$name | tail -1; done; set +e",
    "run_tests discover",
    "git commit -qam 'Import MutableMapping from collections.abc' && git status --short",
    "git format-patch -1 --stdout > /workspace/output/fix.patch; git show --stat HEAD",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("downloads", type=Path, help="the folder with cachetools-2.0.1.tar.gz")
    parser.add_argument("--output", default=".", help="the folder for fix.patch")
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()

    with Client(development=options.development) as client, client.open() as box:
        box.files.upload(options.downloads / "cachetools-2.0.1.tar.gz")
        for command in COMMANDS:
            result = box.shell(command, merge_streams=True)
            print(f"$ {command}\n{result.stdout}[exit code {result.exit_code}]\n")
        closed = box.close()
        client.download_outputs(closed, options.output)
        print(f"verified {closed.raw['extensions']['live']['receipts']} receipts")


if __name__ == "__main__":
    main()
