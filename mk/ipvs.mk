.PHONY: test-ipvs

# The real kube-proxy in IPVS mode. Each test boots a guest, and takes minutes.
test-ipvs: lab-tools native kernels
	@tools/provide.sh ipset ipvsadm conntrack
	$(LABTEST) -tags=ipvs -p=1 -timeout=1h $(TESTFLAGS) -run=InIPVSMode ./test/overlay ./test/policy ./test/firewall
