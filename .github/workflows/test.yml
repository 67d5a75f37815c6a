name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      CCACHE_DIR: ${{ github.workspace }}/.deps/ccache
      CCACHE_MAXSIZE: 500M
      JOBS: 3
      # The Macs are virtual. They have Metal and Core ML, and asking for a Neural Engine can hang.
      PD_COREML_UNITS: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: .deps/ccache
          key: ccache-${{ matrix.os }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.os }}-
      - run: env -u PD_COREML_UNITS make test

      # One failure does not hide what the other steps would show.
      - name: Answer on mlx
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        shell: bash
        run: make run SPLITS=mlx,mlx | tee /dev/stderr | grep Paris
      - name: Check the package
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: make check-package
      - name: Prefill through Core ML
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        timeout-minutes: 30
        run: bash scripts/check_core_ml.sh
      - name: Write doctor's report
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        timeout-minutes: 30
        shell: bash
        run: build/bin/pd-engine doctor 2>&1 | tee build/doctor.txt
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        with:
          name: doctor-${{ matrix.os }}
          path: build/doctor.txt
