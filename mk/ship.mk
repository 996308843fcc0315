# The image's name: in the image archives, the manifest and the chart in dist/.
DEFAULT_IMAGE := $(shell sed -n 's/^ *image: "\(.*\)"/\1/p' deploy/kube-flannel.yml | head -1)
IMAGE         ?= $(DEFAULT_IMAGE)
IMAGE_TAG      = $(lastword $(subst :, ,$(IMAGE)))
DEBIAN_MIRROR ?= http://deb.debian.org
DIST          ?= dist
CLIENTS       ?= darwin-amd64 darwin-arm64 windows-amd64
PREFIX        ?= /usr/local

MKIMAGE = CGO_ENABLED=0 go run ./deploy/mkimage -image '$(IMAGE)' -version '$(VERSION)' -arches '$(ARCHES)' -mirror '$(DEBIAN_MIRROR)' -out $(DIST)
NATIVE  = $(shell go env GOARCH)
E2E     = -tags e2e -timeout=60m -v -run '$(RUN)' $(TESTFLAGS) ./test/e2e -args -dist '$(abspath $(DIST))'

.PHONY: manifest image image-ipsec push chart dist clients install e2e e2e-kind test-packages $(DIST)/kube-flannel.yml

# Run this after any change to the chart or the alerts.
manifest:
	cp deploy/alerts.yml deploy/chart/files/alerts.yml
	helm template twill deploy/chart --namespace kube-flannel --kube-version 1.30.0 --values deploy/manifest-values.yaml > deploy/kube-flannel.yml

$(DIST)/kube-flannel.yml:
	mkdir -p $(DIST)
	sed 's|"$(DEFAULT_IMAGE)"|"$(IMAGE)"|' deploy/kube-flannel.yml > $@

# dist/twill-image-<arch>.tar, and the manifest that names it.
image: $(ARCHES:%=build-%) $(DIST)/kube-flannel.yml
	$(MKIMAGE)

# dist/twill-image-ipsec-<arch>.tar: the same with strongSwan, whose tag ends in -ipsec.
image-ipsec: $(ARCHES:%=build-%)
	mkdir -p $(DIST)
	$(MKIMAGE) -ipsec

push: $(ARCHES:%=build-%) $(DIST)/kube-flannel.yml
	$(MKIMAGE) -push
	$(MKIMAGE) -push -ipsec

# The chart takes its version from the image's tag, which must be like v1.2.3.
chart:
	rm -rf .cache/chart && mkdir -p .cache && cp -r deploy/chart .cache/chart
	sed -i 's|^  repository: .*|  repository: $(IMAGE:%:$(IMAGE_TAG)=%)|' .cache/chart/Chart.yaml
	helm package .cache/chart --destination $(DIST) --version $(IMAGE_TAG:v%=%) --app-version $(IMAGE_TAG)

dist: $(ARCHES:%=archive-%) $(DIST)/kube-flannel.yml
	cd $(DIST) && sha256sum $(ARCHES:%=twill-$(VERSION)-linux-%.tar.gz) kube-flannel.yml > SHA256SUMS

archive-%: build-% $(DIST)/kube-flannel.yml
	GOARCH=$* $(GOBUILD) -o bin/linux-$*/kubectl-twill ./cmd/kubectl-twill
	tar --create --gzip --file $(DIST)/twill-$(VERSION)-linux-$*.tar.gz --owner=0 --group=0 --numeric-owner \
		--transform 's|^|twill-$(VERSION)/|' \
		-C $(CURDIR)/bin/linux-$* twill twill-cni kubectl-twill -C $(CURDIR)/deploy twill.service -C $(abspath $(DIST)) kube-flannel.yml

# kubectl-twill alone, for the systems that run no agent.
clients: $(CLIENTS:%=client-%)
	cd $(DIST) && sha256sum $(CLIENTS:%=kubectl-twill-$(VERSION)-%.tar.gz) > kubectl-twill-SHA256SUMS

client-%:
	mkdir -p $(DIST)
	GOARCH=$(lastword $(subst -, ,$*)) $(subst GOOS=linux,GOOS=$(firstword $(subst -, ,$*)),$(GOBUILD)) -o bin/$*/ ./cmd/kubectl-twill
	cd bin/$* && tar --create --gzip --file $(abspath $(DIST))/kubectl-twill-$(VERSION)-$*.tar.gz --owner=0 --group=0 --numeric-owner kubectl-twill*

# Installs what `make build` made, so that only this step needs root.
install:
	install -D -m 755 -t $(DESTDIR)$(PREFIX)/bin bin/twill bin/twill-cni bin/kubectl-twill
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/lib/systemd/system deploy/twill.service

# On two virtual machines; or on the cluster of CLUSTER=<kubeconfig>, which must
# be able to pull IMAGE, and whose node is restarted by `$(REBOOT) <node>`.
e2e: native
ifdef CLUSTER
	$(MAKE) $(DIST)/kube-flannel.yml
	go test -count=1 $(E2E) -cluster '$(abspath $(CLUSTER))' -reboot '$(REBOOT)'
else
	@tools/provide.sh etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl
	$(MAKE) kernels image ARCHES=amd64
	$(LABTEST) $(E2E)
endif

e2e-kind: native
	$(MAKE) image ARCHES=$(NATIVE)
	test/e2e/kind.sh $(DIST)/twill-image-$(NATIVE).tar

# Both images and a push; then, from a clone of HEAD, an install, the archive and its unit.
test-packages: lab-tools kernels
	MAKEFLAGS= CGO_ENABLED=0 go test -tags e2e -count=1 -timeout 30m ./deploy/mkimage ./test/packages
