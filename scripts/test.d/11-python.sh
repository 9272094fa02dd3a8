#!/bin/bash
# Python is formatted and lint-free, and its source type-checks.
source "$(dirname "$0")/../lib.sh"
ruff format --check --quiet .
ruff check .
mypy
