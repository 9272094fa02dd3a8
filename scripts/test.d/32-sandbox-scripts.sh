#!/bin/bash
# The JavaScript that runs inside sandboxes passes eslint.
source "$(dirname "$0")/../lib.sh"
mapfile -t files < <(sources 'capability-shell/*.js' 'src/*.cjs')
[[ -d clients/typescript/node_modules ]] || npm --prefix clients/typescript ci --no-audit --no-fund
clients/typescript/node_modules/.bin/eslint --config clients/typescript/eslint.config.js \
    --parser-options sourceType:script --rule '@typescript-eslint/no-require-imports: off' "${files[@]}"
