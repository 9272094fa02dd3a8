#!/bin/bash
# The scenarios in the guest, in production mode.
source "$(dirname "$0")/../lib.sh"
GUEST_TIMEOUT=${GUEST_TIMEOUT:-3600} scenarios --guest
