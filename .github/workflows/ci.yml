name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The tests compare with Debian's tools, of which some need root. They also make namespaces,
    # which Ubuntu 24.04 denies to an ordinary user, and Docker to an ordinary container.
    container:
      image: debian:12
      options: --privileged --init
    steps:
      - name: Install what the checkout needs
        run: |
          apt-get update -qq
          apt-get install -qq -y --no-install-recommends bzip2 ca-certificates git
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0 # the tests install earlier releases from the history
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - uses: actions/cache@v5
        with:
          path: .cache/downloads
          key: downloads-linux-${{ hashFiles('tests/helpers/downloads.py', 'smolpack/builder/debian.py', 'pyproject.toml') }}
      - run: .ci/run
      - run: scripts/test-long

  versions:
    strategy:
      fail-fast: false
      matrix:
        run: [oldest, newest, lowest]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    container:
      image: debian:12
      options: --privileged --init
    steps:
      - name: Install what the checkout needs
        run: |
          apt-get update -qq
          apt-get install -qq -y --no-install-recommends bzip2 ca-certificates git
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0 # the tests look for earlier releases in the history
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: scripts/test-versions ${{ matrix.run }}

  macos:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0 # the tests install earlier releases from the history
      - run: brew install micromamba
      - uses: actions/cache@v5
        with:
          path: .cache/downloads
          key: downloads-macos-${{ hashFiles('tests/helpers/downloads.py', 'smolpack/builder/debian.py', 'pyproject.toml') }}
      # Without CI, a test whose tool exists only on Linux is skipped.
      - run: env -u CI scripts/test

  # As a user has it: on the runner itself, and without root.
  action:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./
      - run: |
          smolpack doctor
          smolpack build examples/hello -t hello
          smolpack boot hello
