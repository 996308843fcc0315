# The last release, from which test/upgrade starts.
RELEASE = f43d16f
export TWILL_RELEASE_BIN = $(TWILL_CACHE)/release-$(RELEASE)

test test-slow-path: $(TWILL_RELEASE_BIN)

$(TWILL_RELEASE_BIN):
	@echo "Building the last release for the upgrade test (about 1 CPU-minute, once)"
	@if git cat-file -e $(RELEASE); then \
		set -e; rm -rf $@.new; mkdir -p $@.new; git archive $(RELEASE) | tar -x -C $@.new; \
		$(MAKE) -s -C $@.new native VERSION=$(RELEASE); mv $@.new/bin $@; rm -rf $@.new; \
	else echo "This checkout lacks it, so that test will be skipped, or fail in CI: run git fetch --unshallow"; fi
