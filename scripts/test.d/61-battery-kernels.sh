#!/bin/bash
# The battery again, on Linux 6.1 and on a kernel without Landlock.
source "$(dirname "$0")/../lib.sh"
scenarios --guest --kernel 6.1 battery:it_passes | sed 's/^/[6.1] /' &
trap wait EXIT
scenarios --guest --append lsm=yama,bpf battery:it_passes | sed 's/^/[no Landlock] /'
wait $!
