SOAK_ROUNDS ?= 120
SOAK_SEED   ?= $(shell date +%s)

.PHONY: soak

# The chaos test at length. A failure prints the seed that repeats it. An agent
# with a planted leak first shows that the check on memory can fail.
soak: lab-tools native
	echo '{"Replace": {"cmd/agent/leak.go": "test/repair/testdata/leak.go"}}' > bin/leak.json
	$(GOBUILD) -overlay bin/leak.json -o bin/twill-leaky ./cmd/agent
	cd test/repair && $(LABTEST) -timeout=0 -tags=soak -run 'PlantedLeak|TestChaos' -chaos.leaky=$(CURDIR)/bin/twill-leaky \
		-chaos.rounds=$(SOAK_ROUNDS) -chaos.seed=$(SOAK_SEED)
