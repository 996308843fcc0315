.PHONY: bpf check-bpf test-fastpath-kernels

BPF_PACKAGES = ./internal/subsystem/fastpath ./internal/subsystem/policy/guard

# Both need clang, llvm-strip and libbpf's headers. The committed objects are
# those of Debian 12's clang 14.
bpf:
	go generate $(BPF_PACKAGES)

check-bpf:
	@before=$$(cksum $(BPF_PACKAGES:=/programs_bpf*)) && $(MAKE) --no-print-directory bpf && \
	test "$$before" = "$$(cksum $(BPF_PACKAGES:=/programs_bpf*))" || \
	{ echo "The eBPF objects were out of date, or could not be built: run 'make bpf' and commit them." >&2; exit 1; }

lint: check-bpf

# The fast path's tests on each of Debian's kernels. That takes several minutes.
test-fastpath-kernels: lab-tools native kernels
	$(LABTEST) -tags=kernels -timeout=1h $(TESTFLAGS) -run=TestOnDebiansKernels ./test/fastpath
