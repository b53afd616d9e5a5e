# This workflow has never run.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", command: .ci/run}
          - {python: "3.11", command: make docs}
          - {python: "3.10", command: make test-oldest}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}

  # Triton has no wheels for these. With CI unset, its tests are skipped rather than failed.
  elsewhere:
    runs-on: ${{ matrix.system }}
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --editable '.[test]' --constraint tests/constraints.txt
      - run: pip install --no-deps --requirement tests/requirements-no-deps.txt
      - run: subpixel check
      - run: env -u CI pytest --numprocesses=auto --dist=loadfile
