name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: Swatinem/rust-cache@v2
      - run: cargo test --locked

  cuda:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/with-cuda scripts/kernel-report
      - run: scripts/gpu-bundle "$(scripts/build-cuda)"
      - uses: actions/upload-artifact@v4
        with:
          name: gpu-check
          path: gpu-check.tar.gz

  cuda-emulated:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: Swatinem/rust-cache@v2
      - run: "cargo test --locked --features cuda-emulated --test behaviour -- cuda:: devices::"
        env:
          NEXTOK_SANITIZE: "1"

  metal:
    runs-on: macos-latest
    steps:
      - uses: actions/checkout@v5
      - uses: Swatinem/rust-cache@v2
      - run: cargo build --locked --release --features metal
      - run: scripts/gpu-check --binary target/release/nextok --device metal --only checks
