.PHONY: test-backend-changes

# These need WireGuard, IPIP and GRE, and take minutes each in a guest.
test-backend-changes: lab-tools native kernels
	$(LABTEST) -tags=kernels -timeout=1h -parallel=1 $(TESTFLAGS) -run='TestEncryption|TestWireGuardsKeys|TestChangeFromIPIP' ./test/backends
