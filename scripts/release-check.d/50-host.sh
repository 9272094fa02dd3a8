#!/bin/bash
# The slow scenarios on this machine, with the soak of 100,000 operations.
source "$(dirname "$0")/../lib.sh"
scenarios --slow
