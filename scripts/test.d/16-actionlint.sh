#!/bin/bash
# The GitHub workflows pass actionlint.
source "$(dirname "$0")/../lib.sh"
needs actionlint
actionlint .github/workflows/*.yml
