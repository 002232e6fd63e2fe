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
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # As root, since some tests act as other users.
      - run: sudo --preserve-env env "PATH=$PATH" make lint test

  list-suites:
    runs-on: ubuntu-24.04
    outputs:
      suites: ${{ steps.list.outputs.suites }}
    steps:
      - uses: actions/checkout@v6
      - id: list
        run: echo "suites=$(make -s list-suites)" >> "$GITHUB_OUTPUT"

  # One job for each row of mk/suites.mk.
  suite:
    needs: list-suites
    strategy:
      fail-fast: false
      matrix:
        suite: ${{ fromJSON(needs.list-suites.outputs.suites) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # two suites install from this repository's history
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v6
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v3
      # As root, since some suites install Debian packages and make network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" make "test-$SUITE"
        env:
          SUITE: ${{ matrix.suite }}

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
