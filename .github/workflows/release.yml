name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { os: ubuntu-22.04, name: linux-x86_64 }
          - { os: ubuntu-22.04-arm, name: linux-aarch64 }
          - { os: macos-latest, name: macos-aarch64, features: metal }
          - { os: windows-latest, name: windows-x86_64, suffix: .exe }
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - run: cargo build --locked --release --features "${{ matrix.features }}"
      - run: |
          mkdir nextok
          cp "target/release/nextok${{ matrix.suffix }}" README.md LICENSE nextok
          target/release/nextok man > nextok/nextok.1
          tar -czf "nextok-${{ matrix.name }}.tar.gz" nextok
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: nextok-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes nextok-*.tar.gz
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
