.PHONY: test-backend-changes

# Every change, with no loss tolerated. Those that need WireGuard, IPIP or GRE take minutes each in a guest.
test-backend-changes: lab-tools native kernels
	$(LABTEST) -tags=kernels -timeout=1h -parallel=1 $(TESTFLAGS) -run='TestEncryption|TestWireGuardsKeys|TestChange' ./test/backends
