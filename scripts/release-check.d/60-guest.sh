#!/bin/bash
# The slow scenarios in the guest, with the soak of 1,000 operations.
source "$(dirname "$0")/../lib.sh"
GUEST_TIMEOUT=${GUEST_TIMEOUT:-14400} scenarios --guest --slow
