# Needs a self-hosted runner that can reach a real worker and has `sandbox-supervisor` on its PATH.
# Without the variable SANDBOX_WORKER_URL the job shows as skipped. A NO_GO fails it.
name: Smoke

on:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * *"

permissions: {}

jobs:
  smoke:
    if: vars.SANDBOX_WORKER_URL != ''
    runs-on: [self-hosted, linux]
    timeout-minutes: 15
    steps:
      - name: Smoke
        shell: bash
        env:
          URL: ${{ vars.SANDBOX_WORKER_URL }}
          KEYS: ${{ vars.SANDBOX_TRUSTED_KEYS }}
          TOKEN: ${{ secrets.SANDBOX_WORKER_TOKEN }}
        run: |
          sandbox-supervisor smoke --json --worker "$URL" \
            --token-file <(printenv TOKEN) --public-key <(printenv KEYS) | tee smoke.json
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: smoke-report
          path: smoke.json
