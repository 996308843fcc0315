.PHONY: test-backend-changes

# Every change of backend or MTU. Those that `make test` leaves out take about a minute each, in a guest.
test-backend-changes: lab-tools native kernels
	$(LABTEST) -tags=kernels -timeout=1h -parallel=1 $(TESTFLAGS) -run='TestEncryption|TestWireGuardsKeys|TestChange|TestIPsec.' ./test/backends
