#!/bin/bash
# The TypeScript client builds, is lint-free, and agrees with the shared vectors.
source "$(dirname "$0")/../lib.sh"
cd clients/typescript
npm ci --no-audit --no-fund # which runs tsc
npm run --silent lint
npm test --silent
