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
