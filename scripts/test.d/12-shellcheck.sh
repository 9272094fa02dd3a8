#!/bin/bash
# Every shell script passes shellcheck.
source "$(dirname "$0")/../lib.sh"
scripts=()
while read -r file; do
    if [[ $file == *.sh ]] || head -n1 "$file" | grep -qaE '^#!.*[/ ](ba)?sh\b'; then scripts+=("$file"); fi
done < <(sources .)
shellcheck "${scripts[@]}"
