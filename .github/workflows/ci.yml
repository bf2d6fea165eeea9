name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    # Debian 12, because the compilers for the GPU checks come from its packages.
    container: python:3.11-bookworm
    timeout-minutes: 60
    strategy:
      matrix:
        part: [main, native]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run ${{ matrix.part }}
        env:
          TORCH_INDEX_URL: https://download.pytorch.org/whl/cpu
