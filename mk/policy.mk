.PHONY: test-domains-kernels

# domainNames on each of Debian's kernels, with the real CoreDNS.
test-domains-kernels: lab-tools native kernels
	@tools/provide.sh coredns
	$(LABTEST) -tags=kernels -timeout=20m $(TESTFLAGS) -run=TestDomainNamesOnDebiansKernels ./test/policy
