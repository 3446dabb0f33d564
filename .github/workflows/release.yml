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
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    env:
      NAME: packwise-${{ matrix.target }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install Rust
        run: rustup toolchain install stable --profile minimal && rustup default stable
      - name: Test the kernels on this processor
        run: cargo test --release --locked -p packwise-kernels
      - name: Build the binary
        if: runner.os != 'Linux'
        run: cargo build --release --locked --target-dir target-binary
      # A binary needs the glibc that it was linked with, and the runner's is newer than many users have.
      - name: Build the binary for glibc 2.28
        if: runner.os == 'Linux'
        run: |
          docker run --rm --user "$(id -u):$(id -g)" -v "$PWD:/src" -w /src -v "$(rustc --print sysroot):/rust:ro" \
            -e CARGO_HOME=/tmp/cargo -e RUSTC=/rust/bin/rustc "quay.io/pypa/manylinux_2_28_$(uname -m)" \
            /rust/bin/cargo build --release --locked --target-dir target-binary
      - name: Pack the binary with its completions
        run: |
          mkdir -p "$NAME/completions" dist
          cp README.md LICENSE "$NAME"
          cp "target-binary/release/packwise${{ runner.os == 'Windows' && '.exe' || '' }}" "$NAME"
          for shell in bash zsh fish powershell; do
            "$NAME/packwise" completions "$shell" > "$NAME/completions/packwise.$shell"
          done
          tar -czf "dist/$NAME.tar.gz" "$NAME"
      - name: Build the abi3 wheel
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --out dist --target-dir target-wheel
      - name: Run the wheel's command
        run: python -m pip install --no-deps dist/*.whl && packwise --version
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY" --generate-notes
