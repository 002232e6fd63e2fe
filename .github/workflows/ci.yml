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
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # one test installs from this repository's git URL
      - uses: actions/setup-python@v5
        with:
          # The last is the default. The oldest stack runs on the first.
          python-version: |
            3.10
            3.11
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
      # As root, since some suites install Debian packages and make network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
