name: ci
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    # Debian, whose chromium is a plain package; Ubuntu's is a snap.
    container:
      image: python:3.11-bookworm
      options: --init
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
  image:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, gpu]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        if: matrix.target == 'gpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build -f docker/Dockerfile --target ${{ matrix.target }} -t segtrial .
      # The runner has no GPU, so this shows only that each image works on a CPU.
      - run: docker run --rm --init segtrial segtrial demo
