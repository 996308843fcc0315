# docs/development.md describes these targets.

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
ARCHES  ?= amd64 arm64
LDFLAGS  = -s -w -X main.version=$(VERSION)
GOBUILD  = CGO_ENABLED=0 GOOS=linux go build -trimpath -ldflags '$(LDFLAGS)'

# What is fetched or built once, for every checkout.
TWILL_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/twill
export TWILL_CACHE
export PATH := $(PATH):/usr/sbin:/sbin:$(TWILL_CACHE)/bin

# eBPF needs the real root. With SUDO= the lab takes a user namespace instead.
SUDO ?= $(if $(filter 0,$(shell id -u)),,sudo -E env "PATH=$(PATH)")
# LABTEST is `go test` for packages that use the lab, on the binaries in bin/.
LABTEST = TWILL_BIN=$(CURDIR)/bin CGO_ENABLED=0 go test -trimpath -exec '$(SUDO)' -count=1

PKG   ?= ./...
RUN   ?= .
BENCH ?= .
RAPID_SEED ?= 1

.DEFAULT_GOAL := build
.PHONY: build native test bench demo lint lab-tools kernels clean

build: native $(ARCHES:%=build-%)

native:
	$(GOBUILD) -o bin/twill ./cmd/agent
	$(GOBUILD) -o bin/twill-cni ./cmd/cni

build-%:
	GOARCH=$* $(GOBUILD) -o bin/linux-$*/twill ./cmd/agent
	GOARCH=$* $(GOBUILD) -o bin/linux-$*/twill-cni ./cmd/cni

# The plugin is tested as it ships: it is too short-lived to race.
test: lab-tools kernels native
	go build -trimpath -race -o bin/twill-race ./cmd/agent
	TWILL_BIN=$(CURDIR)/bin RAPID_SEED=$(RAPID_SEED) RAPID_NOFAILFILE=true \
		go test -trimpath -race -exec '$(SUDO)' -count=1 -timeout=20m -run '$(RUN)' $(TESTFLAGS) $(PKG)

bench: lab-tools native
	$(LABTEST) -timeout=0 -run='^$$' -bench='$(BENCH)' -benchtime=1x ./test/bench

demo: lab-tools native
	CGO_ENABLED=0 go build -trimpath -o bin/demo ./internal/lab/demo
	@TWILL_BIN=$(CURDIR)/bin $(SUDO) bin/demo $(if $(KEEP),-keep)

lab-tools:
	@tools/provide.sh etcd kube-apiserver kube-proxy

kernels: $(TWILL_CACHE)/kernels/6.1 $(TWILL_CACHE)/kernels/6.12

$(TWILL_CACHE)/kernels/%: tools/vm-init.sh
	@tools/fetch-kernel.sh $* $@

lint:
	go vet -tags e2e ./...
	golangci-lint run

clean:
	rm -rf bin dist .cache

include $(wildcard mk/*.mk)
