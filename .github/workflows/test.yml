name: test

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The upgrade test builds the last release.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/micromamba
          init-shell: none
      - run: sudo modprobe br_netfilter
      # .ci/run needs Debian 12, and the lab makes namespaces and loads eBPF programs.
      - name: Run .ci/run
        run: |
          docker run --rm --privileged \
            --volume "$PWD:/twill" --workdir /twill \
            --volume /lib/modules:/lib/modules:ro \
            --volume "$RUNNER_TEMP/micromamba:/usr/local/bin/micromamba:ro" \
            "golang:$(sed -n 's/^go //p' go.mod)-bookworm" \
            bash -ec 'git config --global safe.directory "*"; .ci/run'
