#!/bin/bash
# scripts/quickstart --vm runs in production mode.
source "$(dirname "$0")/../lib.sh"
output=$(scripts/quickstart --vm | tee >(cat >&2))
grep -qxF '  sandbox   linux-bwrap-supervisor' <<<"$output"
grep -qxF '6 * 7 = 42' <<<"$output"
