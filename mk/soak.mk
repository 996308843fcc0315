SOAK_ROUNDS ?= 120
SOAK_SEED   ?= $(shell date +%s)

.PHONY: soak

# The chaos test at length. A failure prints the seed that repeats it.
soak: lab-tools native
	cd test/repair && $(LABTEST) -timeout=0 -run TestChaos -chaos.rounds=$(SOAK_ROUNDS) -chaos.seed=$(SOAK_SEED)
