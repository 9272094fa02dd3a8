#!/bin/bash
# The scenarios on this machine, in development mode.
source "$(dirname "$0")/../lib.sh"
# shellcheck disable=SC2119 # no pattern means all
scenarios
