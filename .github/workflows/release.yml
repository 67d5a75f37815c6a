name: release

# A tag makes a draft release with the wheels and the archives. A manual run only builds them.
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
          - { os: ubuntu-24.04, tag: manylinux_2_28_x86_64 }
          - { os: ubuntu-24.04-arm, tag: manylinux_2_28_aarch64 }
          - { os: macos-14, tag: macosx_14_0_arm64 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      JOBS: 3
      PD_COREML_UNITS: cpu
      TAG: ${{ matrix.tag }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: make cuda-toolkit
      - run: make check-package
      - name: Build the wheels for Python 3.12 and later, and for 3.11
        run: |
          make check-wheel
          bash scripts/wheel.sh "$(command -v python)"
      # They are built against glibc 2.28 or macOS 14, and hold every other library that they need.
      - name: Tag them
        run: |
          python -m pip install wheel
          python -m wheel tags --remove --platform-tag "$TAG" build/wheels/*.whl
          mv build/pd-engine-*.tar.gz build/wheels
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.tag }}
          path: build/wheels/*

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: files
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" files/* --draft --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
