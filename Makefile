# docs/development.md describes these targets.

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
ARCHES  ?= amd64 arm64
LDFLAGS  = -s -w -X main.version=$(VERSION)
# gRPC's tracing runs text/template. While anything does, the linker keeps every
# exported method of every library, which costs each agent 4 MiB of memory.
GOBUILD  = CGO_ENABLED=0 GOOS=linux go build -trimpath -tags grpcnotrace -ldflags '$(LDFLAGS)'

# What is fetched or built once, for every checkout.
TWILL_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/twill
export TWILL_CACHE
export PATH := $(PATH):/usr/sbin:/sbin:$(TWILL_CACHE)/bin

# eBPF needs the real root. With SUDO= the lab takes a user namespace instead.
SUDO ?= $(if $(filter 0,$(shell id -u)),,sudo -E env "PATH=$(PATH)")
# LABTEST is `go test` for packages that use the lab, on the binaries in bin/.
LABENV   = TWILL_BIN=$(CURDIR)/bin CGO_ENABLED=0
LABFLAGS = -trimpath -exec '$(SUDO)' -count=1
LABTEST  = $(LABENV) go test $(LABFLAGS)
# GOTEST is `go test` that ends by listing what failed and what was skipped. CI runs a
# test that failed once more, alone: traffic that is starved of CPU never counts as busy.
RERUN  = --rerun-fails=1 --rerun-fails-max-failures=20 --rerun-fails-abort-on-data-race
GOTEST = gotestsum --format=$(if $(filter -v,$(TESTFLAGS)),standard-verbose,pkgname) --format-hide-empty-pkg \
	$(if $(CI),$(RERUN)) --packages='$(PKG)' --

LAB_TOOLS = ip nft iptables depmod etcd kube-apiserver kube-proxy

PKG   ?= ./...
RUN   ?= .
BENCH ?= .

export RAPID_SEED ?= 1
export RAPID_NOFAILFILE = true
# By default every process under the race detector sleeps for a second before it exits.
export GORACE = atexit_sleep_ms=0

.DEFAULT_GOAL := build
.PHONY: build native test test-guests test-programs test-slow-path bench demo demo-tools demo-programs lint lab-tools test-tools kernels clean

build: native $(ARCHES:%=build-%)

native:
	$(GOBUILD) -o bin/twill ./cmd/agent
	$(GOBUILD) -o bin/twill-cni ./cmd/cni
	$(GOBUILD) -o bin/kubectl-twill ./cmd/kubectl-twill

build-%:
	GOARCH=$* $(GOBUILD) -o bin/linux-$*/twill ./cmd/agent
	GOARCH=$* $(GOBUILD) -o bin/linux-$*/twill-cni ./cmd/cni

# The agent runs under the race detector too; the plugin runs as it ships.
RACETEST = TWILL_BIN=$(CURDIR)/bin $(GOTEST) -trimpath -race -exec '$(SUDO)' -count=1 -timeout=30m
# These run the lab in an emulated machine, which is slow.
GUEST_TESTS = ^Test(WithModules|WithModulesBesideFlannel|IPsec|IPVSLeadsNobodyIntoTheTunnel|BridgeVLANs|ServiceInIPVSComesBeforeAHostPort)$$

test: test-programs
	$(RACETEST) -run '$(RUN)' -skip '$(GUEST_TESTS)' $(TESTFLAGS)

test-guests: PKG = ./test/backends ./test/cni ./test/firewall
test-guests: test-programs
	$(RACETEST) -run '$(GUEST_TESTS)' $(TESTFLAGS)

test-programs: test-tools native
	go build -trimpath -race -o bin/twill-race ./cmd/agent

# The fast path changes nothing but speed, so the same traffic passes without it.
test-slow-path: PKG = $(filter-out %/fastpath,$(shell go list ./test/...))
test-slow-path: test-tools native
	TWILL_AGENT_FLAGS=--fast-path=off $(LABENV) $(GOTEST) $(LABFLAGS) -timeout=30m -run '$(RUN)' $(TESTFLAGS)

bench: test-tools native
	@tools/provide.sh iperf3 sockperf nginx wrk redis-server dnsmasq dnsperf
	$(LABTEST) -timeout=0 -run='^$$' -bench='$(BENCH)' -benchtime=1x $(TESTFLAGS) ./test/bench

# Where Kubernetes would have to be built, the demo runs on etcd alone.
demo:
	@$(MAKE) -s -j2 demo-tools demo-programs
	@TWILL_BIN=$(CURDIR)/bin $(SUDO) bin/demo $(if $(KEEP),-keep)

demo-tools:
	@tools/provide.sh --quick $(LAB_TOOLS)
	@tools/provide.sh /proc/sys/net/bridge

demo-programs:
	@echo "Building twill and the demo (about two minutes the first time)"
	@$(GOBUILD) -o bin/twill ./cmd/agent
	@$(GOBUILD) -o bin/twill-cni ./cmd/cni
	@$(GOBUILD) -o bin/demo ./internal/lab/demo

lab-tools:
	@tools/provide.sh $(LAB_TOOLS)
	@tools/provide.sh /proc/sys/net/bridge

test-tools: lab-tools
	@tools/provide.sh gotestsum gcc conntrack ethtool ipvsadm /usr/lib/cni helm kubectl prometheus promtool bird /usr/lib/frr
	@$(MAKE) -s kernels || echo "The tests that need a virtual machine will be skipped, or fail in CI."

kernels:
	@tools/provide.sh qemu-system-x86_64 depmod xz zstd
	@tools/fetch-kernel.sh 6.1 $(TWILL_CACHE)/kernels/6.1
	@tools/fetch-kernel.sh 6.12 $(TWILL_CACHE)/kernels/6.12

# The linter's cache holds paths, so each checkout needs its own.
lint:
	@tools/provide.sh golangci-lint
	CGO_ENABLED=0 go vet -trimpath -tags e2e,ipvs,kernels,soak ./...
	CGO_ENABLED=0 GOFLAGS="$(GOFLAGS) -trimpath" GOLANGCI_LINT_CACHE=$(CURDIR)/.cache/lint golangci-lint run

clean:
	rm -rf bin dist .cache

include $(wildcard mk/*.mk)
