# Tests of the overlay, the plugin and the fast path that need no API server.
ARM64_RUN ?= ^Test(Established|FlowsWithin|BothPaths|ShortConnections)

.PHONY: test-arm64

test-arm64: build-arm64
	@tools/provide.sh qemu-system-aarch64 depmod cpio
	GOARCH=arm64 CGO_ENABLED=0 go test -trimpath -c -o .cache/arm64/fastpath.test ./test/fastpath
	cp bin/linux-arm64/twill bin/linux-arm64/twill-cni .cache/arm64
	DEBIAN_MIRROR=$(DEBIAN_MIRROR) tools/run-on-arm64.sh $(CURDIR)/.cache/arm64 \
		'CI=true TWILL_VM=6.1 TWILL_BIN=/tmp ETCD_UNSUPPORTED_ARCH=arm64 ./fastpath.test -test.v -test.run="$(ARM64_RUN)"'
