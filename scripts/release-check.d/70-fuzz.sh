#!/bin/bash
# Each parser of untrusted bytes is fuzzed for ten minutes (FUZZ_SECONDS).
source "$(dirname "$0")/../lib.sh"
needs c++
fuzz/run "${FUZZ_SECONDS:-600}"
