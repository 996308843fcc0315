VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
ARCHES  ?= amd64 arm64
LDFLAGS  = -s -w -X main.version=$(VERSION)
GOBUILD  = CGO_ENABLED=0 GOOS=linux go build -trimpath -ldflags '$(LDFLAGS)'

.DEFAULT_GOAL := build
.PHONY: build test lint clean

# bin/linux-<arch>/ for each of ARCHES, and this machine's in bin/.
build: $(ARCHES:%=build-%)
	$(GOBUILD) -o bin/twill ./cmd/agent
	$(GOBUILD) -o bin/twill-cni ./cmd/cni

build-%:
	GOARCH=$* $(GOBUILD) -o bin/linux-$*/twill ./cmd/agent
	GOARCH=$* $(GOBUILD) -o bin/linux-$*/twill-cni ./cmd/cni

test:
	go test -race -count=1 ./...

lint:
	go vet ./...
	golangci-lint run

clean:
	rm -rf bin dist .cache

include $(wildcard mk/*.mk)
