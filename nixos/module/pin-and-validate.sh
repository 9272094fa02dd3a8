#!/bin/bash
# Write OUT: SETTINGS, and the hash of each FILE as the pin NAME. Fail unless PROGRAM accepts it.
#
# usage: pin-and-validate.sh PROGRAM SETTINGS OUT NAME=FILE...
set -euo pipefail
program=$1 settings=$2 out=$3
shift 3
{
    cat "$settings"
    printf '\n[pins]\n'
    for pin; do
        hash=$(sha256sum <"${pin#*=}")
        echo "${pin%%=*} = \"sha256:${hash%% *}\""
    done
} >"$out"
"$program" validate --config "$out"
