name: kind

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  e2e:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - name: Install kind and Debian's keys
        run: |
          go install sigs.k8s.io/kind@v0.29.0
          sudo apt-get update
          sudo apt-get install --yes debian-archive-keyring
          sudo modprobe br_netfilter
      - run: make e2e-kind
