name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: x86_64}
          - {runner: ubuntu-24.04-arm, arch: aarch64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    # The binary then runs wherever glibc is 2.36 or later.
    container: rust:1.95-bookworm
    env:
      NAME: sandbox-supervisor-${{ matrix.arch }}-linux
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: scripts/setup
      - run: cargo build --locked --release
      - name: Pack
        run: |
          mkdir -p dist "$NAME"
          cp -r target/release/sandbox-supervisor deploy docs policy README.md "$NAME"
          "$NAME/sandbox-supervisor" man "$NAME/man"
          "$NAME/sandbox-supervisor" cutover build-id >"dist/$NAME.build-id"
          tar -czf "dist/$NAME.tar.gz" "$NAME"
          cd dist
          sha256sum "$NAME.tar.gz" >"$NAME.tar.gz.sha256"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist

  # A draft, so that a person adds the acceptance record before it is published.
  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag dist/*
        env:
          GH_TOKEN: ${{ github.token }}
