# The long forms of the fault tests. `make soak` takes about half an hour; each part runs alone.
FUZZ := .venv-fuzz
FUZZ_SECONDS ?= 600
SOAK := $(BIN)/pytest -q -s tests/heavy/test_soak.py
SUITES += test-network

.PHONY: soak soak-cuts soak-kills soak-flat soak-network soak-fuzz test-network
soak: soak-cuts soak-kills soak-flat soak-network soak-fuzz

soak-cuts soak-kills soak-flat: soak-%: $(VENV)/.dev
	$(SOAK) -k $*

soak-network: $(VENV)/.dev network-tools
	$(BIN)/pytest -q -s tests/heavy/test_network.py -k "soak or heals"

test-network: $(VENV)/.dev network-tools
	$(BIN)/pytest -q tests/heavy/test_network.py -k "not soak"

soak-fuzz: soak-fuzz-native soak-fuzz-plugrl

# An input that crashes or hangs is saved in $(FUZZ).
soak-fuzz-%: $(FUZZ)/.installed
	$(FUZZ)/bin/python -m tests.heavy.fuzz $* -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=$(FUZZ)/

$(FUZZ)/.installed: | $(VENV)/.dev
	$(call venv_with,$(FUZZ),atheris)
