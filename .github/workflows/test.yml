name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { venv: .venv, torch: -c constraints.txt torch, command: bash .ci/run }
          - { venv: .venv, torch: -c constraints.txt torch, command: make test-tutorials }
          - { venv: .venv-oldest, torch: torch==2.11, command: make test-oldest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of torch
        run: |
          python -m venv ${{ matrix.venv }}
          ${{ matrix.venv }}/bin/pip install ${{ matrix.torch }} --index-url https://download.pytorch.org/whl/cpu
      - run: ${{ matrix.command }}
  browser:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of torch, and a browser
        run: |
          python -m venv .venv
          .venv/bin/pip install -c constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
          .venv/bin/pip install -c constraints.txt playwright
          .venv/bin/playwright install --with-deps chromium
      - run: make browser-check
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: screenshots
          path: screenshots/
