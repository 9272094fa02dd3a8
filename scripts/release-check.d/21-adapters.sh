#!/bin/bash
# The adapters pass Inspect's and LangChain's own suites, as PyPI has them.
source "$(dirname "$0")/../lib.sh"

cargo build --locked --all-features
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
SANDBOX_SUPERVISOR_BIN=$(realpath "${CARGO_TARGET_DIR:-target}/debug/sandbox-supervisor")
export SANDBOX_SUPERVISOR_BIN HUMANWORK_SANDBOX_SUPERVISOR_SOCK=$work/none
unset PYTHONPATH

python3 -m venv "$work/venv"
# langchain-tests 1.1.9 agrees with deepagents 0.6, and not with 0.7.
"$work/venv/bin/pip" install --quiet './clients/python[inspect,deepagents]' \
    inspect-ai==0.3.298 deepagents==0.6.12 langchain-tests==1.1.9
"$work/venv/bin/pytest" -q -p no:cacheprovider --asyncio-mode=auto clients/python/suites
