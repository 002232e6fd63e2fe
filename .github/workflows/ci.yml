name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # one test installs from this repository's git URL
      - uses: actions/setup-python@v6
        with:
          # The last is the default. The others are for test-oldest and test-pythons.
          python-version: |
            3.10
            3.13
            3.11
      - uses: actions/setup-node@v6
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v3
      # As root, since some suites install Debian packages and make network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run

  # What `make test-wine` runs with Python for Windows, on the real systems.
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install -e . -r tests/portable-requirements.txt
      - run: python -m tests.heavy.stack local,vector,masks,replaced,modes,single,calls,batched
      - run: python -m pytest -q "@tests/portable.txt"
