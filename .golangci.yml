version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errname
    - errorlint
    - gocritic
    - intrange
    - makezero
    - misspell
    - nilnesserr
    - nolintlint
    - predeclared
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling # Close, Flush, Print and Remove

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [twill]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

run:
  build-tags: [e2e, ipvs, kernels, soak]
  allow-serial-runners: true
