# A tag such as v0.1.0 builds an archive for each target with cargo-dist, and drafts a release that holds them.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          # The oldest runners, so that the binary needs no newer glibc than it must.
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-22.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-22.04-arm }
          - { target: aarch64-apple-darwin, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust and cargo-dist
        run: |
          rustup toolchain install stable --profile minimal --no-self-update
          rustup default stable
          cargo install cargo-dist --locked --version "$(sed -n 's/^cargo-dist-version = "\(.*\)"/\1/p' dist-workspace.toml)"
      - name: Build
        run: dist build --artifacts=local --target="$TARGET" --tag="$GITHUB_REF_NAME"
      - name: Check the archive's binary
        run: |
          tar -xf "target/distrib/dalsegno-$TARGET.tar.xz" -C "$RUNNER_TEMP"
          "$RUNNER_TEMP/dalsegno-$TARGET/dalsegno" verify --shape tiny-qwen3 --device cpu --longest-prompt 600
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: target/distrib/*.tar.xz*
          if-no-files-found: error

  draft:
    needs: build
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag --generate-notes ./*.tar.xz*
